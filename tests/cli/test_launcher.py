import sys

import pytest

from headway.cli.launcher import Launcher
from headway.errors import RunFailedError
from headway.runtime.storage.run import RunStorage
from headway.spec.load import load_run
from tests.support.runs import services, wait_until
from tests.support.specs import write_run


def test_a_service_that_keeps_dying_at_the_same_step_fails_the_run(tmp_path, monkeypatch):
    (tmp_path / "python").write_text('#!/bin/sh\ncase "$*" in *trainer) exit 1;; esac\nexec sleep 600\n')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    said = []
    with Launcher(
        load_run(write_run(tmp_path, "model")), "id", RunStorage(tmp_path), tmp_path, said.append
    ) as launcher:

        def die_after(step):
            launcher.step_finished(step)
            wait_until(launcher.trainer_has_ended)
            trainer = services(tmp_path)["trainer"]
            wait_until(lambda: launcher.restart_the_dead() or services(tmp_path)["trainer"] != trainer)

        for step in (1, 2, 3, 4, 4, 4):
            die_after(step)
        with pytest.raises(RunFailedError, match="trainer died 4 times"):
            die_after(4)
    assert said == ["Restarting trainer: it ended with status 1"] * 6
