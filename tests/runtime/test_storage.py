import json

import pytest

from headway.errors import BadInputError
from headway.runtime.storage import LOGS, RunStorage, SupersededError


@pytest.fixture
def commit(tmp_path):
    def commit(storage, step, keep=2):
        (tmp_path / "staged" / "model").mkdir(parents=True, exist_ok=True)
        (tmp_path / "staged" / "model" / "weights").write_text(f"step {step}")
        storage.commit(step, tmp_path / "staged", dict.fromkeys(LOGS, f"{step}\n"), keep)

    return commit


def claimed(folder):
    storage = RunStorage(folder)
    storage.claim()
    return storage


def checkpoints(storage):
    return sorted(path.name for path in (storage.folder / "checkpoints").iterdir())


def test_logs_are_rebuilt_from_commits_alone_and_outlive_their_checkpoints(tmp_path, commit):
    first = claimed(tmp_path / "run")
    for step in (1, 2, 3):
        commit(first, step)
    (first.folder / "metrics.jsonl").write_text("1\n2\n3\n4\n")
    second = claimed(first.folder)
    second.rebuild_logs()
    (first.folder / "model").mkdir()
    (first.folder / "model" / "README.md").write_text("the user's")
    second.publish_model()
    assert (first.folder / "model" / "README.md").exists()
    assert (first.folder / "model" / "weights").stat().st_nlink == 1
    assert (first.folder / "metrics.jsonl").read_text() == "1\n2\n3\n"
    assert (first.folder / "model" / "weights").read_text() == "step 3"
    assert checkpoints(second) == ["step-000002-owner-1", "step-000003-owner-1"]


def test_a_local_checkpoint_is_written_once_and_is_as_readable_as_any_new_file(tmp_path):
    storage, weights = claimed(tmp_path / "run"), tmp_path / "staged" / "weights"
    weights.parent.mkdir()
    weights.touch(0o600)
    (tmp_path / "any").touch()
    inode = weights.stat().st_ino
    storage.commit(1, weights.parent, dict.fromkeys(LOGS, ""), 1)
    found = (storage.folder / storage.head.checkpoints[0] / "weights").stat()
    assert (found.st_ino, found.st_mode) == (inode, (tmp_path / "any").stat().st_mode)


def test_a_superseded_owner_commits_nothing_and_deletes_nothing(tmp_path, commit):
    old = claimed(tmp_path / "run")
    commit(old, 1)
    new = claimed(old.folder)
    with pytest.raises(SupersededError):
        old.check_owner()
    with pytest.raises(SupersededError):
        commit(old, 2, keep=1)
    assert RunStorage(old.folder).head.checkpoints == ["checkpoints/step-000001-owner-1"]
    assert "step-000001-owner-1" in checkpoints(new)

    (new.folder / "checkpoints" / "my-copy").mkdir()
    commit(new, 2, keep=1)
    assert checkpoints(new) == ["my-copy", "step-000002-owner-2"]


def test_a_later_format_is_refused(tmp_path):
    claimed(tmp_path)
    (record,) = (tmp_path / "history" / "records").iterdir()
    record.write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInputError, match="needs a newer Headway"):
        RunStorage(tmp_path)
