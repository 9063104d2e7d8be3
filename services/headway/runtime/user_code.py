"""Calls into user code, in a child process that can be killed. Both ends are here.

Requests are marshalled, which is several times quicker for token ids. Replies, which user code could forge, are JSON.
"""

import asyncio
import faulthandler
import json
import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

from headway.errors import BadInputError
from headway.runtime.processes import ProcessGroup
from headway.runtime.redaction import redact

Plain = TypeVar("Plain")
_REPLY_LIMIT_BYTES = 64 << 20
_PRINT_LIMIT_BYTES = 1 << 20
_LOAD_SECONDS = 600


class UserCodeError(Exception):
    """The child died or ran out of time. The next call starts a new one."""


class _Output(asyncio.Protocol):
    """What the child prints goes to our log, without secrets, and not so much of it that the disk fills."""

    def __init__(self, quiet: bool) -> None:
        self.room = _PRINT_LIMIT_BYTES
        self._quiet = quiet
        self._unfinished = b""

    def data_received(self, data: bytes) -> None:
        """In whole lines, so that no secret is cut in two."""
        data = self._unfinished + data
        end = len(data) if len(data) > _PRINT_LIMIT_BYTES else data.rfind(b"\n") + 1
        self._unfinished = data[end:]
        self._write(data[:end])

    def eof_received(self) -> None:
        self.data_received(b"\n" if self._unfinished else b"")

    def _write(self, data: bytes) -> None:
        if self._quiet or self.room < 0:
            return
        text, self.room = redact(data[: self.room].decode(errors="replace")), self.room - len(data)
        cut = f"\n[this call printed over {_PRINT_LIMIT_BYTES >> 20} MiB, which is the limit; the rest is dropped]\n"
        with suppress(OSError):
            print(text, end=cut if self.room < 0 else "", file=sys.stderr, flush=True)


class UserCode:
    """One child, which runs `python -m MODULE`, is set up with `settings`, and takes one call at a time.

    The code runs on the child's main thread, so libraries that time themselves with SIGALRM work.
    """

    def __init__(self, module: str, settings: Any, quiet: bool = False) -> None:
        self._module = module
        self._settings = settings
        self._output = _Output(quiet)
        self._group: ProcessGroup | None = None

    async def start(self) -> None:
        if self._group:
            return
        self._group = ProcessGroup()
        ours, theirs = socket.socketpair()
        printed, prints = os.pipe()
        with theirs, os.fdopen(prints, "wb") as output:
            self._process = self._group.start(
                [sys.executable, "-P", "-u", "-m", self._module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={name: value for name, value in os.environ.items() if not name.startswith("HEADWAY_")},
                stdout=output,
                stderr=output,
            )
        pipe = os.fdopen(printed, "rb")  # The loop closes it when the child is gone.
        await asyncio.get_running_loop().connect_read_pipe(lambda: self._output, pipe)
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=_REPLY_LIMIT_BYTES)
        if refusal := await self._exchange(self._settings, _LOAD_SECONDS):
            self.close()
            raise BadInputError(redact(refusal))

    async def call(self, request: Any, timeout: float) -> Any:
        await self.start()
        return await self._exchange(request, timeout)

    def close(self) -> None:
        if self._group:
            self._group.close()
            self._group = None
            self._writer.close()

    async def _exchange(self, request: Any, timeout: float) -> Any:
        self._output.room = _PRINT_LIMIT_BYTES
        try:
            async with asyncio.timeout(timeout):
                self._writer.write(marshal.dumps(_frozen(request)))
                return json.loads(await self._reader.readuntil())
        except TimeoutError:
            self._output.room = _PRINT_LIMIT_BYTES
            self._process.send_signal(signal.SIGUSR1)  # For its stacks.
            await asyncio.sleep(0.1)
            self.close()
            raise UserCodeError(f"gave no answer within {timeout:g} s, and its process was killed") from None
        except asyncio.LimitOverrunError:
            self.close()
            raise UserCodeError(f"returned over {_REPLY_LIMIT_BYTES >> 20} MiB, which is the limit") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            self.close()
            raise UserCodeError("ended its own process, or crashed it") from None


def copy_of(value: Plain) -> Plain:
    """Of plain data. No two parts of the copy are the same object, even if they were."""
    copy: Plain = marshal.loads(_frozen(value))
    return copy


def _frozen(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # Later versions keep track of shared parts.


def _requests(stream: BinaryIO) -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            yield marshal.loads(marshal.load(stream))  # Wrapped, because `load` reads a stream item by item.


def answer_calls(set_up: Callable[[Any], Callable[[Any], Any]]) -> None:
    """The child's main loop. `set_up` turns the settings into the function that answers each call."""
    faulthandler.register(signal.SIGUSR1)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    requests = _requests(connection.makefile("rb"))

    def reply(value: Any) -> None:
        connection.sendall(json.dumps(value).encode() + b"\n")

    try:
        answer = set_up(next(requests))
    except BadInputError as error:
        reply(str(error))
        return
    reply(None)
    for request in requests:
        reply(answer(request))
