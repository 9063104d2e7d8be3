"""The training rows, and which of them each draw is."""

import hashlib
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.episodes.group import Message, Row
from headway.errors import BadInputError, FaultError

Prompt = str | list[Message]
_MOST_ROW_BYTES = 16 << 20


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
        # Latin-1 gives one character for each byte, so that a line is measured, and blamed, before it is decoded.
        with _opened(source) as stream, io.TextIOWrapper(stream, "latin-1") as text:
            self._add_all(iter(partial(text.readline, _MOST_ROW_BYTES + 2), ""), _without_secrets(source))

    def _add_all(self, lines: Iterator[str], source: str) -> None:
        for number, line in enumerate(lines, 1):
            try:
                if len(line) > _MOST_ROW_BYTES + 1:
                    raise ValueError(f"the row is over {_MOST_ROW_BYTES >> 20} MiB, which is the limit")
                self._add(line.encode("latin-1").decode("utf-8-sig").strip())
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


@contextmanager
def _opened(source: str) -> Iterator[Any]:
    """As a stream of bytes."""
    if "://" not in source:
        try:
            with Path(source).open("rb") as file:
                yield file
        except OSError as error:
            raise BadInputError(f"cannot read the data file {source}: {error.strerror}") from None
        return
    if not source.startswith(("http://", "https://")):
        raise BadInputError("data.train must be a path, or an http or https URL")
    import requests
    import urllib3

    cannot = f"cannot download {_without_secrets(source)}"
    retry = urllib3.Retry(
        4,
        backoff_factor=0.5,
        status_forcelist=(429, 500, 502, 503, 504),
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its warnings, like the errors' text, quote the URL's query.
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
            if not (response := session.get(source, timeout=60, stream=True)).ok:
                raise BadInputError(f"{cannot}: the server answered {response.status_code}")
            response.raw.decode_content, response.raw.auto_close = True, False
            yield response.raw
    except requests.RequestException as error:
        raise BadInputError(f"{cannot}: {type(error).__name__}") from None
    except urllib3.exceptions.HTTPError as error:
        raise FaultError(f"{cannot}: it broke off with {type(error).__name__}") from None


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
