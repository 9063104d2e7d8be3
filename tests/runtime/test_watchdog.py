import asyncio
import faulthandler
import time

import pytest

from headway.errors import FaultError
from headway.runtime import watchdog
from headway.runtime.service import first_of


def test_only_a_stage_that_stands_still_while_the_process_runs_is_stuck(monkeypatch, capfd):
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.01)
    dog, passed = watchdog.Watchdog(0.2), []

    async def waits_for_ever():
        await asyncio.Event().wait()

    async def work():
        with dog.stage("slow work", lambda: len(passed)):
            for _ in range(10):
                passed.append(await asyncio.sleep(0.05))
            time.sleep(0.5)  # As when the machine is paused.
            passed.append(await asyncio.sleep(0.05))
        with dog.stage("the last stage"):
            await waits_for_ever()

    with pytest.raises(FaultError, match="stuck in the last stage"):
        asyncio.run(first_of(work(), dog.run(600)))
    faulthandler.cancel_dump_traceback_later()
    assert "in waits_for_ever" in capfd.readouterr().err
