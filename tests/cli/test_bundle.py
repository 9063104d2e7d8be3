import os

import pytest

from headway.cli.bundle import bundle
from headway.errors import BadInputError
from headway.runtime.sources import pack, unpack
from headway.spec.load import load_run
from tests.support.specs import write_run


def bundled(file, *overrides, extra=()):
    document, files = bundle(load_run(file, overrides), file.parent, extra)
    return document["spec"], files


def test_a_reward_brings_the_modules_that_it_imports_and_nothing_else(tmp_path):
    file = write_run(tmp_path, "hub/model", rewards="import json, first\nfrom pack.second import coin\n")
    (tmp_path / "pack").mkdir()
    sources = {"first.py": "import rewards", "pack/__init__.py": "", "pack/second.py": "from . import third"}
    for name, text in (sources | {"pack/third.py": "", "unused.py": "", ".env": "", "words.txt": ""}).items():
        (tmp_path / name).write_text(text)
    spec, files = bundled(file, extra=[tmp_path / "words.txt"])
    assert set(files) == {"data.jsonl", "rewards.py", *sources, "pack/third.py", "words.txt"}
    assert (spec["data"]["train"], spec["reward"]["functions"]) == ("data.jsonl", [{"python": "rewards.py:coin"}])


def test_an_included_folder_leaves_its_hidden_files_at_home(tmp_path):
    file = write_run(tmp_path, "hub/model")
    for name in ("more/a.txt", "more/.env", "more/.git/config", "more/deep/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert set(bundled(file, extra=[tmp_path / "more"])[1]) == {
        "data.jsonl",
        "rewards.py",
        "more/a.txt",
        "more/deep/b.txt",
    }


def test_files_from_outside_the_run_files_folder_arrive_whole_where_the_spec_says(tmp_path):
    (tmp_path / "project").mkdir()
    file, row = write_run(tmp_path / "project", "hub/model"), f'{{"prompt": "{os.urandom(1 << 20).hex()}"}}\n'
    (tmp_path / "my data é.jsonl").write_text(row)
    spec, files = bundled(file, "data.train=../my data é.jsonl")
    parts = pack(files)
    assert len(parts) == 2 and parts == pack(files)
    (mounted := tmp_path / "mounted").mkdir()
    for key, part in (parts | {"plain.txt": b"plain"}).items():
        (mounted / key).write_bytes(part)
    unpack(mounted, tmp_path / "pod")
    assert (tmp_path / "pod" / spec["data"]["train"]).read_text() == row
    assert (tmp_path / "pod" / "plain.txt").read_text() == "plain"

    (mounted / min(parts)).unlink()
    with pytest.raises(BadInputError, match="lacks a part"):
        unpack(mounted, tmp_path / "pod")


def test_urls_and_paths_on_volumes_stay_as_they_are(tmp_path):
    file = write_run(tmp_path, "/volume/model")
    for source in ("https://example.invalid/d.jsonl", "/volume/d.jsonl"):
        spec, files = bundled(file, f"data.train={source}")
        assert (spec["model"]["name"], spec["data"]["train"], list(files)) == ("/volume/model", source, ["rewards.py"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=absent.jsonl", "there is no file"),
        ("data.train=../absent.jsonl", "there is no file"),
        ("data.train=rewards.py", "line 2: not valid JSON"),
        ("reward.functions.0.python=absent.py:f", "there is no file"),
        ("model.name=./tiny", "a folder of this machine"),
    ],
)
def test_what_would_fail_on_the_cluster_is_refused_here(tmp_path, override, words):
    with pytest.raises(BadInputError, match=words):
        bundled(write_run(tmp_path, "hub/model"), override)


def test_files_past_the_limit_are_refused_unread(tmp_path):
    file = write_run(tmp_path, "hub/model")
    os.truncate(tmp_path / "data.jsonl", 1 << 40)
    with pytest.raises(BadInputError, match="as a URL, or on a volume"):
        bundled(file)
