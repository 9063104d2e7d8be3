"""Keeping this process's secrets out of the text that it writes, which may quote an error of any library."""

import logging
import os
import re
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"(^|_)(KEY|PASSWORD|SECRET|TOKEN)$")
_PASSWORD_IN_URL = re.compile(r"^\w+://[^/:]*:([^/]+)@")
_SHORTEST = 8
"""A shorter value is more likely to be an ordinary word."""


def redact(text: str) -> str:
    """Hide the values of the environment variables that are named like secrets, and the passwords of URLs in any."""
    found = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            found.add(value.strip())
        if url := _PASSWORD_IN_URL.match(value):
            found |= {url[1], unquote(url[1])}
    for secret in sorted(found, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[hidden]")
    return text


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def log_without_secrets() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
