"""The training rows, and which of them each draw is."""

import hashlib
import json
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.episodes.group import Message, Row
from headway.errors import BadInputError

Prompt = str | list[Message]


def prompt_of(row: Row) -> Prompt:
    prompt: Prompt = row["prompt"] if row.get("prompt") is not None else row["question"]
    return prompt


def locate_draw(draw: int, rows: int, seed: int) -> tuple[int, int]:
    """The draw's epoch and row. Each epoch is its own shuffle of all the rows."""
    epoch, place = divmod(draw, rows)
    return epoch, int(_shuffle(rows, seed, epoch)[place])


@lru_cache(maxsize=2)
def _shuffle(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy promises never to change RandomState's stream, and a resumed run depends on that.
    return np.random.RandomState([seed, epoch]).permutation(rows)


class Dataset:
    """A JSONL file, checked in full. Rows are kept as text, which takes a fraction of the memory of parsed ones."""

    def __init__(self, source: str) -> None:
        self.columns: Counter[str] = Counter()
        """For each column, the number of rows that give it a value."""
        self.has_messages = False
        self._lines: list[str] = []
        lines = _read(source).splitlines()
        source = _without_secrets(source)
        for number, line in enumerate(lines, 1):
            try:
                self._add(line.decode("utf-8-sig").strip())
            except UnicodeError:
                raise BadInputError(f"{source}, line {number}: not UTF-8 text; save the file as UTF-8 JSONL") from None
            except json.JSONDecodeError as error:
                problem = f"not valid JSON ({error.msg}, column {error.colno}); each line must be one whole row"
                raise BadInputError(f"{source}, line {number}: {problem}") from None
            except (ValueError, RecursionError) as error:
                raise BadInputError(f"{source}, line {number}: {error}") from None
        if not self._lines:
            raise BadInputError(f"the data file {source} is empty")

    def _add(self, line: str) -> None:
        if not line:
            return
        row = json.loads(line)
        self.has_messages |= isinstance(_checked_prompt(row), list)
        for column, value in row.items():
            self.columns[column] += value is not None
        self._lines.append(line)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        """The row as written. A column that only other rows have is None, so a reward can always name it."""
        row: Row = json.loads(self._lines[index])
        return dict.fromkeys(self.columns) | row

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for line in self._lines:
            digest.update(line.encode() + b"\n")
        return digest.hexdigest()


def _read(source: str) -> bytes:
    if "://" not in source:
        try:
            return Path(source).read_bytes()
        except OSError as error:
            raise BadInputError(f"cannot read the data file {source}: {error.strerror}") from None
    if not source.startswith(("http://", "https://")):
        raise BadInputError("data.train must be a path, or an http or https URL")
    import requests

    try:
        response = requests.get(source, timeout=60)
    except requests.RequestException as error:  # Its text quotes the URL's query.
        raise BadInputError(f"cannot download {_without_secrets(source)}: {type(error).__name__}") from None
    if not response.ok:
        raise BadInputError(f"cannot download {_without_secrets(source)}: the server answered {response.status_code}")
    return response.content


def _without_secrets(source: str) -> str:
    """A URL may have a password, or a signature in its query."""
    return re.sub(r"(?<=://)[^?]*@|\?.*", "", source) if "://" in source else source


def _checked_prompt(row: Any) -> Prompt:
    if not isinstance(row, dict):
        raise ValueError("each line must be one JSON object")
    if row.get("prompt") is None and row.get("question") is None:
        raise ValueError(f"the row needs a `prompt` or a `question`; its keys are: {', '.join(row) or 'none'}")
    prompt = prompt_of(row)
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise ValueError("the prompt must be text, or a list of messages that each have a `role` and a `content`")
    return prompt


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
    )
