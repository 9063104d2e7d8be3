"""The process that hosts a service: its signals, its HTTP endpoints, its watchdog and its last words."""

import asyncio
import errno
import faulthandler
import importlib
import logging
import signal
import traceback
from contextlib import suppress
from pathlib import Path

import redis

from headway.errors import ExplainedError, FaultError, RunFailedError
from headway.runtime.health import health_server
from headway.runtime.last_words import LastWords
from headway.runtime.notices import PassOn, notices
from headway.runtime.redaction import log_without_secrets, redact
from headway.runtime.service import Service, StoppedError, first_of
from headway.runtime.watchdog import dump_stacks

log = logging.getLogger(__name__)


async def host(service: Service, http_address: str, termination_log: Path | None, notice_file: Path | None) -> int:
    """Return an exit status."""
    log_without_secrets()
    notices.addHandler(PassOn(service.progress, notice_file))
    faulthandler.enable()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, dump_stacks)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, service.stopping.set)
    cause, status = "", 0
    try:
        async with health_server(http_address, lambda: service.ready):
            await first_of(_serve(service), service.watchdog.run(service.spec.silence_seconds))
    except StoppedError:
        pass
    except Exception as error:  # The last handler of the process.
        explained = _explained(error)
        cause, status = redact(str(explained)), explained.exit_status
        log.error("%s", cause)
    if termination_log:
        with suppress(OSError):  # The disk may be full, and the status says most.
            termination_log.write_bytes(LastWords(cause, service.progress).encode())
    return status


async def _serve(service: Service) -> None:
    def show_why_not_ready() -> None:
        if not service.ready:
            log.warning("not ready after %g s; these are the stacks", service.spec.stall_seconds)
            dump_stacks()

    asyncio.get_running_loop().call_later(service.spec.stall_seconds, show_why_not_ready)
    # Importing torch takes seconds, during which /healthz must answer.
    role = await asyncio.to_thread(importlib.import_module, f"headway.{service.role}.service")
    await role.serve(service)


def _explained(error: Exception) -> ExplainedError:
    """Tell the run's failures, which a restart would only repeat, from the machine's."""
    match error:
        case ExplainedError():
            return error
        case redis.ResponseError() if "maxmemory" in str(error):
            return RunFailedError(
                "Redis is full; give it more memory, or lower adaptiveAsync.maxVersionGap so that it holds fewer groups"
            )
        case redis.ConnectionError() | redis.TimeoutError():
            return FaultError(f"cannot use Redis: {error}")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return RunFailedError(f"the disk is full: {error}")
    return FaultError("".join(traceback.format_exception(error)))
