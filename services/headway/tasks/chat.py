"""From a row's prompt to token ids, and from sampled ids to text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from headway.episodes.group import Message
from headway.episodes.outcome import DrawFailedError, Outcome
from headway.tasks.data import Prompt
from headway.tasks.model_files import cannot_load

_QUESTION, _REPLY = "\ue000question", "\ue000reply"
_FIRST_MARK = re.compile(r"<[^>]*>|\[[^\]]*\]|\S+")


class Chat:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code).get_text_config()
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise cannot_load(folder, error) from None
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self._bos: str = self._tokenizer.bos_token or ""

        sources = [self._tokenizer, config]
        if (folder / "generation_config.json").exists():
            sources.append(GenerationConfig.from_pretrained(folder))
        ends = [getattr(source, "eos_token_id", None) for source in sources]
        self.end_tokens = frozenset(
            t for end in ends if end is not None for t in (end if isinstance(end, list) else [end])
        )

        if self._tokenizer.chat_template:
            self._learn_the_template()

    def encode(self, prompt: Prompt) -> list[int]:
        try:
            if isinstance(prompt, list):
                ids = self._tokenize(self._render(prompt))
            elif not self._tokenizer.chat_template:
                ids = self._tokenize(prompt, add_special_tokens=not (self._bos and prompt.startswith(self._bos)))
            elif self._is_rendered(prompt):
                ids = self._tokenize(self._template_bos + prompt.removeprefix(self._template_bos))
            else:
                ids = self._tokenize(self._render([{"role": "user", "content": prompt}]))
        except (TemplateError, TypeError, ValueError) as error:  # A template may refuse a role or a kind of content.
            raise DrawFailedError(Outcome.PROMPT_UNUSABLE, f"the prompt cannot be rendered: {error}") from None
        if not ids:
            raise DrawFailedError(Outcome.PROMPT_UNUSABLE, "the prompt is empty")
        return ids

    def room_after(self, prompt_ids: Sequence[int], max_tokens: int) -> int:
        """How long an answer to this prompt may be."""
        room = max_tokens if self.context is None else min(max_tokens, self.context - len(prompt_ids))
        if room < 1:
            detail = f"the prompt is too long: {len(prompt_ids)} tokens, for a context of {self.context}"
            raise DrawFailedError(Outcome.PROMPT_TOO_LONG, detail)
        return room

    def decode(self, ids: Sequence[int] | NDArray[np.int32]) -> str:
        """An array is quicker than a list, whose every item transformers looks at."""
        if len(ids) and ids[-1] in self.end_tokens:
            ids = ids[:-1]
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Megabytes take many seconds, so the beginning is tried first. Few tokens have 16 characters.
        if self.context and len(text) > 16 * self.context:
            begun = self._tokenizer.encode(text[: 16 * self.context], verbose=False)
            if len(begun) > 2 * self.context:
                detail = f"the prompt is too long: {len(text):,} characters, for a context of {self.context} tokens"
                raise DrawFailedError(Outcome.PROMPT_TOO_LONG, detail)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, messages: list[Message]) -> str:
        """A last message from the assistant is the start of the answer."""
        begun = messages[-1]["role"] == "assistant"
        return str(
            self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
            )
        )

    def _learn_the_template(self) -> None:
        """Find how the template opens a conversation, and how it hands over from the user to the assistant."""
        question = {"role": "user", "content": _QUESTION}
        asked = self._render([question])
        reply = {"role": "assistant", "content": _REPLY}
        # Not the last turn, to which some templates add a reasoning block that rendered text may or may not have.
        answered = self._render([question, reply, question])
        tails = [text.partition(_QUESTION)[2] for text in (asked, answered)]
        self._handover = commonprefix(tails).strip()  # noqa: RUF071 - these are not paths.
        self._template_bos = self._bos if asked.startswith(self._bos) else ""
        openings = [asked]
        with suppress(TemplateError):  # Some templates have no system role.
            openings.append(self._render([{"role": "system", "content": _QUESTION}, question]))
        marks = [_FIRST_MARK.search(text.partition(_QUESTION)[0].removeprefix(self._bos)) for text in openings]
        self._openers = tuple(mark[0] for mark in marks if mark)

    def _is_rendered(self, text: str) -> bool:
        opens = (
            text.removeprefix(self._bos).lstrip().startswith(self._openers) if self._openers else bool(self._handover)
        )
        return opens and self._handover in text
