"""Telling whether a file is as it was committed. The hash is XXH3 of 64 bits, which is quicker than any disk."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from headway.runtime.storage.format import DamagedError
from headway.runtime.storage.store import StoredFile


def checksum(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return xxh3_64(content).hexdigest()
    algorithm: Any = xxh3_64
    with content.open("rb") as file:
        return str(hashlib.file_digest(file, algorithm).hexdigest())


def checked(files: Sequence[StoredFile], expected: Mapping[str, str], folder: str) -> list[StoredFile]:
    """Those that are expected, or all if none is. One that has changed raises DamagedError at its end."""

    def chunks_of(file: StoredFile) -> Iterator[bytes]:
        digest = xxh3_64()
        for chunk in file.chunks:
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != expected[file.name]:
            raise DamagedError(f"{folder} is damaged: {file.name} fails its checksum")

    if not files or (missing := expected.keys() - {file.name for file in files}):
        raise DamagedError(f"{folder} is damaged: {min(missing) if files else 'every file'} is missing")
    return [replace(file, chunks=chunks_of(file)) for file in files if file.name in expected] or list(files)
