"""A run's model, logs and result as a tar stream, from wherever its storage can be read to the user's machine."""

import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from headway.runtime.storage.format import encode_json
from headway.runtime.storage.logs import LOGS
from headway.runtime.storage.run import RunStorage
from headway.runtime.storage.store import StoredFile

NAMES = ("model", *LOGS, "result.json")


def send(storage: RunStorage, stream: IO[bytes]) -> None:
    for file in _files(storage):
        header = tarfile.TarInfo(file.name)
        header.size = file.size
        stream.write(header.tobuf())
        stream.writelines(file.chunks)
        stream.write(bytes(-file.size % tarfile.BLOCKSIZE))
    stream.write(bytes(2 * tarfile.BLOCKSIZE))
    stream.flush()


def receive(stream: IO[bytes], folder: Path) -> None:
    """Raises tarfile.TarError unless all of it arrives. Only plain files are made, and only inside the folder."""
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                StoredFile(member.name, member.size, iter(partial(content.read, 1 << 20), b"")).write_under(folder)
    if not (folder / "result.json").exists():
        raise tarfile.ReadError("the stream ended early")


def _files(storage: RunStorage) -> Iterator[StoredFile]:
    """Of a run that has not succeeded, the newest checkpoint's. The result comes last, so it shows that all came."""
    result = storage.result() or {"outcome": "unfinished", "step": storage.head.step, "cause": None}
    if storage.head.checkpoints:
        model = "model" if result["outcome"] == "succeeded" else f"{storage.head.checkpoints[-1]}/model"
        yield from (replace(file, name=f"model/{file.name}") for file in storage.files_of(model))
    yield from (replace(file, name=f"traces/{file.name}") for file in storage.store.files_under("traces"))
    for name in (*LOGS, "result.json"):
        content = storage.committed(name) if name in LOGS else encode_json(result)
        yield StoredFile(name, len(content), iter([content]))
