"""A run's own files on their way into pods: a zip archive, cut into parts that each fit a ConfigMap."""

import io
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from headway.errors import BadInputError

_PART = "headway-archive."
_PART_BYTES = 900_000
_MOST_BYTES = 32 << 20
_MOST_BYTES_UNPACKED = 256 << 20
_TOO_LARGE = (
    f"the run's files are over {_MOST_BYTES >> 20} MiB compressed, or {_MOST_BYTES_UNPACKED >> 20} MiB as they are, "
    "which is too much to keep in ConfigMaps; give the data as a URL, or on a volume"
)


def check_size(files: Iterable[Path]) -> None:
    if sum(path.stat().st_size for path in files) > _MOST_BYTES_UNPACKED:
        raise BadInputError(_TOO_LARGE)


def pack(files: Mapping[str, Path]) -> dict[str, bytes]:
    """The parts, by their keys. The same files always give the same parts."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.compress_type = zipfile.ZIP_DEFLATED
            with path.open("rb") as file, writer.open(entry, "w") as member:
                while chunk := file.read(1 << 20):
                    member.write(chunk)
                    if archive.tell() > _MOST_BYTES:
                        raise BadInputError(_TOO_LARGE)
    whole = archive.getvalue()
    starts = range(0, len(whole), _PART_BYTES)
    return {f"{_PART}{index:03}": whole[start : start + _PART_BYTES] for index, start in enumerate(starts)}


def unpack(mounted: Path, folder: Path) -> None:
    """Fill the folder with the mounted ConfigMaps' plain keys, and with the archive that the others make up."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(mounted, folder, ignore=shutil.ignore_patterns("..*", f"{_PART}*"), copy_function=shutil.copyfile)
    folder.chmod(0o700)
    if parts := sorted(mounted.glob(f"{_PART}*")):
        try:
            zipfile.ZipFile(io.BytesIO(b"".join(part.read_bytes() for part in parts))).extractall(folder)
        except (zipfile.BadZipFile, ValueError):
            raise BadInputError("files.configMaps lacks a part of the run's files; submit the run again") from None
