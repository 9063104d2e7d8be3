"""A folder or an object store. What is written survives a power cut, and an outage is waited out."""

import os
import re
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import LocalStore, from_url
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from headway.errors import BadInputError, FaultError, RunFailedError
from headway.runtime.notices import notices
from headway.spec.cluster import STORE_URL_PATTERN

Item = TypeVar("Item")
Result = TypeVar("Result")
_AT_ONCE = 6
_RANGE_BYTES = 16 << 20
_PART_BYTES = 5 << 20
# obstore has one class for a lost connection and for most refusals.
_REFUSAL = re.compile(r"status code: (4(?!08|29)\d\d|501|507)|builder error")


class StorageError(RunFailedError):
    """The store or the disk refuses, as when it is full."""


class StorageAwayError(FaultError):
    """The store gave no answer for as long as we could wait."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    chunks: Iterator[bytes]

    def write_under(self, folder: Path) -> None:
        path = folder / self.name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise BadInputError(f"run storage holds a file whose name leads out of its folder: {self.name!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(self.chunks)


class Store:
    def __init__(self, location: Path | str, patience_seconds: float = 30) -> None:
        self.location = str(location)
        self.patience_seconds = patience_seconds
        self.folder = None if "://" in self.location else Path(location)
        if not self.folder and not re.match(STORE_URL_PATTERN, self.location):
            raise BadInputError("an object store's URL must look like s3://BUCKET/FOLDER, or start with gs:// or az://")
        with self.explaining("open"):
            # obstore's own retries end after three minutes, and leave out a write that timed out, so ours go around
            # them. But only its own can repeat one part of a large file.
            self._store = (
                LocalStore(self.folder, automatic_cleanup=True, mkdir=True)
                if self.folder
                else from_url(self.location, retry_config={"max_retries": 2})
            )
            self._uploader = self._store if self.folder else from_url(self.location, retry_config={"max_retries": 30})

    def check_usable(self) -> None:
        """A folder needs hard links, with which it creates a file only if that is absent."""
        self.names_in()
        if self.folder:
            with self.explaining("make files and hard links in"), tempfile.TemporaryDirectory(dir=self.folder) as probe:
                Path(probe, "file").touch()
                Path(probe, "link").hardlink_to(Path(probe, "file"))

    def read(self, path: str) -> bytes | None:
        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return bytes(self._store.get(path).bytes())
            return None

        return self._patiently("read", read)

    def write(self, path: str, content: bytes | Path) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        part = max(_PART_BYTES, size // 9000)  # S3 takes 10,000 parts.
        client = self._uploader if size > part else self._store
        self._patiently("write to", lambda: client.put(path, content, chunk_size=part, max_concurrency=_AT_ONCE))
        self._flush([path])

    def create(self, path: str, content: bytes) -> bool:
        """False if another has made it first. No two callers may give the same content."""

        def create() -> bool:
            with suppress(AlreadyExistsError):
                return bool(self._store.put(path, content, mode="create"))
            if (found := self.read(path)) is None:  # S3 says the same while another create, or our last, is under way.
                raise GenericError(f"{path} can be neither made nor read")
            return found == content  # When the store's answer is lost, the next try finds what the first has made.

        if made := self._patiently("write to", create):
            self._flush([path])
        return made

    def delete(self, path: str) -> None:
        def delete() -> None:
            with suppress(FileNotFoundError):
                self._store.delete(path)

        self._patiently("delete from", delete)

    def delete_under(self, prefix: str, but: str = "") -> None:
        """All of it, or all but one folder in it. A link is removed, and never followed."""
        if not self.folder:
            for file in self.files_under(prefix):
                if not (but and file.name.startswith(f"{but}/")):
                    self.delete(f"{prefix}/{file.name}")
            return
        top = self.folder / prefix
        with self.explaining("delete from"):
            for path in [each for each in top.glob("*") if each.name != but] if but else [top]:
                with suppress(FileNotFoundError):
                    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def upload(self, folder: Path, prefix: str) -> None:
        for name in files_in(folder):
            self.write(f"{prefix}/{name}", folder / name)

    def move_in(self, folder: Path, prefix: str) -> None:
        """As `upload`, but it may take the files away."""
        if not self.folder:
            return self.upload(folder, prefix)
        names = files_in(folder)
        with self.explaining("write to"):
            shutil.copytree(folder, self.folder / prefix, copy_function=_move, dirs_exist_ok=True)
        self._flush([f"{prefix}/{name}" for name in names])

    def files_under(self, prefix: str) -> list[StoredFile]:
        """Their content is read only on demand."""
        if self.folder:
            with self.explaining("list"):
                sizes = {name: (self.folder / prefix / name).stat().st_size for name in files_in(self.folder / prefix)}
        else:
            found = self._patiently("list", lambda: self._store.list(prefix).collect())
            sizes = {each["path"].removeprefix(f"{prefix}/"): each["size"] for each in found}
        return [StoredFile(name, size, self._chunks(f"{prefix}/{name}", size)) for name, size in sizes.items()]

    def names_in(self, prefix: str = "") -> set[str]:
        """Of its files and folders."""
        if self.folder:  # obstore refuses to list a folder that has a file with an odd name.
            return {path.name for path in (self.folder / prefix).glob("*")}
        found = self._patiently("list", lambda: self._store.list_with_delimiter(prefix or None))
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return {path.rpartition("/")[2] for path in paths}

    @contextmanager
    def explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            kind = StorageAwayError if self._is_outage(error) else StorageError
            raise kind(f"cannot {doing} {self.location}: {_brief(error)}") from None

    def _patiently(self, doing: str, request: Callable[[], Result]) -> Result:
        failed_at = 0.0

        def has_waited_enough(state: RetryCallState) -> bool:
            """Since the first failure, because an upload may have taken any time before that."""
            nonlocal failed_at
            failed_at = failed_at or time.monotonic()
            if state.attempt_number == 2:
                notices.warning("%s does not answer; trying for up to %g s", self.location, self.patience_seconds)
            return time.monotonic() - failed_at >= self.patience_seconds

        retrying = Retrying(
            retry=retry_if_exception(self._is_outage),
            wait=wait_random_exponential(0.5, 5),
            stop=has_waited_enough,
            reraise=True,
        )
        with self.explaining(doing):
            return request() if self.folder else retrying(request)

    def _is_outage(self, error: BaseException) -> bool:
        return not self.folder and isinstance(error, GenericError) and not _REFUSAL.search(str(error))

    def _chunks(self, path: str, size: int) -> Iterator[bytes]:
        """In ranges, because an object store's client limits the time of each request."""

        def read(start: int) -> bytes:
            end = min(size, start + _RANGE_BYTES)
            return bytes(self._patiently("read", lambda: self._store.get_range(path, start=start, end=end)))

        yield from several_at_once(read, range(0, size, _RANGE_BYTES))

    def _flush(self, paths: list[str]) -> None:
        """obstore leaves files, and the folders that name them, in the page cache."""
        if not self.folder:
            return
        folders = {parent for file in paths for parent in Path(file).parents}
        for path in [*map(Path, paths), *folders]:
            with self.explaining("write to"):
                descriptor = os.open(self.folder / path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def several_at_once(request: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`. A store's answers are slow to begin, and it gives many at a time."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        begun: deque[Future[Result]] = deque()
        for item in items:
            begun.append(threads.submit(request, item))
            if len(begun) == _AT_ONCE:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def _brief(error: Exception) -> str:
    """obstore's message goes on with a dump, and may quote a URL whose query holds a key."""
    text = re.sub(r"\?\S*=\S*|<\?xml.*", "", str(error).partition("\n")[0]).strip(": ")
    reason = re.search(r"<Message>([^<\n]*)", str(error))
    return f"{text}: {reason[1]}" if reason else text


def _move(source: str, target: str) -> None:
    """safetensors makes files for their owner alone, but the pod that resumes may run as another user."""
    Path(source).chmod(Path(source).parent.stat().st_mode & 0o666)
    shutil.move(source, target)
