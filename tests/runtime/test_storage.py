import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.errors import BadInputError, FaultError
from headway.runtime.storage.history import SupersededError
from headway.runtime.storage.logs import LOGS
from headway.runtime.storage.run import RunStorage
from headway.spec.models import Checkpoint
from headway.trainer.journal import Journal
from tests.support.runs import lines
from tests.support.stored import claimed, commit, resumed

# Dies with no clean-up at the given one of a commit's calls to the store.
KILLED_IN_A_SAVE = """
import os, sys
from headway.runtime.storage.store import Store
from tests.support.stored import claimed, commit

storage, calls_left = claimed(sys.argv[1]), int(sys.argv[2])

def deadly(method):
    def call(*arguments, **options):
        global calls_left
        if (calls_left := calls_left - 1) < 0:
            os._exit(9)
        return method(*arguments, **options)
    return call

for name in ("write", "move_in", "create", "delete_under", "_flush"):
    setattr(Store, name, deadly(getattr(Store, name)))
commit(storage, 2, keep=1)
"""


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def steps_in(folder, log="metrics.jsonl"):
    return [line["step"] for line in lines(folder / log)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_at(folder, *steps, **settings):
    storage = claimed(folder)
    for step in steps:
        commit(storage, step, **settings)
    storage.rebuild_logs()
    return storage


def test_logs_are_rebuilt_from_commits_alone_and_outlive_their_checkpoints(tmp_path):
    saved_at(tmp_path, 1, 2, 3)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4}\n')
    second, weights = resumed(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "README.md").write_text("the user's")
    second.publish_model()
    assert (tmp_path / "model" / "README.md").exists()
    assert (tmp_path / "model" / "weights").stat().st_nlink == 1
    assert steps_in(tmp_path) == [1, 2, 3]
    assert (tmp_path / "model" / "weights").read_text() == weights == "step 3"
    assert checkpoints(tmp_path) == ["step-000002-owner-1", "step-000003-owner-1"]


def test_a_local_checkpoint_is_written_once_and_is_as_readable_as_any_new_file(tmp_path):
    storage, weights = claimed(tmp_path / "run"), tmp_path / "staged" / "weights"
    weights.parent.mkdir()
    weights.touch(0o600)
    (tmp_path / "any").touch()
    inode = weights.stat().st_ino
    storage.commit(1, weights.parent, dict.fromkeys(LOGS, ""), Checkpoint())
    found = (tmp_path / "run" / storage.head.checkpoints[0] / "weights").stat()
    assert (found.st_ino, found.st_mode) == (inode, (tmp_path / "any").stat().st_mode)


def test_a_checkpoint_is_on_the_disk_before_its_record_and_that_before_anything_is_deleted(tmp_path, monkeypatch):
    storage, flushed = saved_at(tmp_path, 1, keep=1), {}
    record, old = tmp_path / "history/records/00000003.json", tmp_path / "checkpoints/step-000001-owner-1/optimizer"
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.setdefault(os.fstat(fd).st_ino, (record.exists(), old.exists()))
    )
    commit(storage, 2, keep=1)
    new = [path for top in ("checkpoints", "history/logs") for path in tmp_path.glob(f"{top}/step-000002*/**/*")]
    assert len(new) == 5 and {flushed[path.stat().st_ino] for path in new} == {(False, True)}
    assert flushed[record.stat().st_ino] == (True, True) and not old.exists()


def test_a_kill_anywhere_in_a_save_leaves_one_checkpoint_that_resumes(tmp_path):
    """Pitfall 19."""
    found = []
    for calls in range(100):
        saved_at(folder := tmp_path / str(calls), 1, keep=1)
        status = subprocess.run([sys.executable, "-c", KILLED_IN_A_SAVE, folder, str(calls)]).returncode
        storage, weights = resumed(folder)
        assert weights == f"step {storage.head.step}" and steps_in(folder) == [1, 2][: storage.head.step]
        assert len(checkpoints(folder)) == 1 and not list(folder.glob(".staging/*"))
        found.append(storage.head.step)
        if status != 9:
            break
    assert status == 0 and found == sorted(found) and found.count(1) > 5 and found.count(2) > 2


def test_after_three_restarts_one_checkpoint_remains(tmp_path):
    """Pitfall 20."""
    for step in (1, 2, 3, 4):
        commit(resumed(tmp_path)[0], step, keep=1)
    assert checkpoints(tmp_path) == ["step-000004-owner-4"]


@pytest.mark.parametrize("file", ["model/weights", "optimizer"])
@pytest.mark.parametrize("damage", [b"step 5", b"step", b"", None])
def test_a_damaged_checkpoint_is_skipped_loudly_and_left_for_the_user(tmp_path, caplog, file, damage):
    saved_at(tmp_path, 2, 4)
    spoilt = tmp_path / "checkpoints/step-000004-owner-1" / file
    spoilt.unlink() if damage is None else spoilt.write_bytes(damage)
    storage, weights = resumed(tmp_path)
    assert (weights, storage.head.step, steps_in(tmp_path)) == ("step 2", 2, [1, 2])
    assert (
        f"step-000004-owner-1 is damaged: {file}" in caplog.text and "back to the checkpoint of step 2" in caplog.text
    )
    commit(storage, 4, keep=1)
    assert resumed(tmp_path)[1] == "step 4" and steps_in(tmp_path, "groups.jsonl") == [1, 2, 3, 4]
    assert checkpoints(tmp_path) == ["step-000004-owner-1", "step-000004-owner-2"]


def test_with_every_checkpoint_damaged_the_run_does_not_start_afresh(tmp_path):
    saved_at(tmp_path, 1, 2)
    for path in tmp_path.glob("checkpoints/*/optimizer"):
        path.write_text("spoilt")
    before = contents(tmp_path)
    with pytest.raises(BadInputError, match="no checkpoint can be resumed from"):
        resumed(tmp_path)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("path", "step"),
    [("records/00000004.json", 4), ("records/00000003.json", 6), ("logs/step-000004-owner-1/metrics.jsonl", 6)],
)
def test_damage_to_the_history_costs_no_line_of_the_logs_that_still_counts(tmp_path, caplog, path, step):
    saved_at(tmp_path, 2, 4, 6, keep=3)
    (tmp_path / "history" / path).write_bytes(b"\0" * 9)
    assert resumed(tmp_path)[1] == f"step {step}" and steps_in(tmp_path) == list(range(1, step + 1))
    assert f"{path} is damaged" in caplog.text and len(checkpoints(tmp_path)) == 3


@pytest.mark.parametrize(("steps", "gone"), [([1], "*"), ([1, 2, 3], "*[34].json"), ([1], "")])
def test_checkpoints_whose_records_are_gone_are_not_taken_for_leftovers(tmp_path, steps, gone):
    saved_at(tmp_path, *steps, keep=3)
    (tmp_path / f"history/records/{len(steps) + 1:08}.json").write_text("")
    for record in tmp_path.glob(f"history/records/{gone or 'none'}"):
        record.unlink()
    before = contents(tmp_path)
    with pytest.raises(BadInputError, match=f"lacks the records of checkpoints/step-00000{steps[-1]}-owner-1"):
        resumed(tmp_path)
    assert contents(tmp_path) == before


def test_a_damaged_record_that_a_later_claim_has_read_costs_nothing(tmp_path):
    saved_at(tmp_path, 2, 4)
    claimed(tmp_path)
    (tmp_path / "history/records/00000003.json").write_text("")
    storage, weights = resumed(tmp_path)
    commit(storage, 6)
    storage.rebuild_logs()
    assert (weights, steps_in(tmp_path)) == ("step 4", [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("keep_models", [False, True])
def test_what_a_user_puts_in_a_checkpoint_neither_damages_it_nor_is_followed_out_of_it(tmp_path, keep_models):
    saved_at(run := tmp_path / "run", 1)
    (tmp_path / "evals").mkdir()
    (tmp_path / "evals" / "scores").write_text("mine")
    (run / "checkpoints/step-000001-owner-1/evals").symlink_to(tmp_path / "evals")
    (run / "checkpoints/step-000001-owner-1/model/Icon\r").write_text("the Finder's")
    storage, _ = resumed(run)
    storage.publish_model()
    commit(storage, 2, keep=1, keepModels=keep_models)
    assert (tmp_path / "evals" / "scores").exists() and len(checkpoints(run)) == 1 + keep_models


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_the_newest_checkpoints_are_kept_whole_and_a_model_that_was_kept_stays(tmp_path_factory, saves):
    folder, whole, models = tmp_path_factory.mktemp("run"), [], set()
    storage = claimed(folder)
    for step, (keep, keep_models, restart) in enumerate(saves, 1):
        commit(storage, step, keep=keep, keepModels=keep_models)
        models |= {*whole, step} if keep_models else set()
        whole = [*whole, step][-keep:]
        storage = resumed(folder)[0] if restart else storage
        for file, wanted in (("optimizer", set(whole)), ("model/weights", models | set(whole))):
            assert {int(str(path).split("step-")[1][:6]) for path in folder.glob(f"checkpoints/*/{file}")} == wanted


def test_a_superseded_owner_changes_nothing_wherever_it_wakes(tmp_path):
    old = saved_at(tmp_path, 1)
    journal = Journal(old)
    new, _ = resumed(tmp_path)
    (tmp_path / "checkpoints" / "my-copy").mkdir()
    commit(new, 2)
    new.write_result("stopped")
    with new.staging() as staged:
        (staged / "half").write_text("written")
        before = contents(tmp_path)
        journal.record({"step": 2}, [])
        acts = [old.rebuild_logs, old.publish_model, old.clear_result, lambda: old.write_result("failed")]
        for act in [*acts, lambda: commit(old, 2, keep=1)]:
            with pytest.raises(SupersededError):
                act()
        assert contents(tmp_path) == before

        old.history.check_owner = lambda: None  # It was paused just after it had looked.
        with pytest.raises(SupersededError):
            commit(old, 2, keep=1)
        assert before.items() <= contents(tmp_path).items()
    assert resumed(tmp_path)[0].head.checkpoints[-1] == "checkpoints/step-000002-owner-2"
    assert checkpoints(tmp_path) == ["my-copy", "step-000001-owner-1", "step-000002-owner-2"]


def test_a_claim_follows_a_last_commit_and_gives_way_to_another_claim(tmp_path):
    first, second, third = claimed(tmp_path), RunStorage(tmp_path), RunStorage(tmp_path)
    commit(first, 1)
    second.history.claim("this")
    assert (second.head.owner, second.head.step) == (2, 1)
    with pytest.raises(FaultError, match="just claimed"):
        third.history.claim("this")


def test_a_later_format_is_refused(tmp_path):
    claimed(tmp_path)
    (record,) = (tmp_path / "history" / "records").iterdir()
    record.write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInputError, match="needs a newer Headway"):
        RunStorage(tmp_path)
