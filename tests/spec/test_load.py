import re
from pathlib import Path

import pytest

from headway.errors import BadInputError
from headway.spec.load import load_run
from headway.spec.models import TrainingRun

DEMO = Path(__file__).parents[2] / "examples" / "sums" / "run.yaml"


def test_the_demo_has_the_documented_defaults_and_paths_beside_it():
    spec = load_run(DEMO).spec
    assert spec.algorithm.learning_rate == 3e-5
    assert list(spec.adaptive_async.model_dump().values()) == [0.15, 0.1, 0.9, 5]
    assert spec.model.name == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert spec.data.train == str(DEMO.with_name("sums.jsonl"))
    assert spec.reward.functions[0].python == f"{DEMO.with_name('rewards.py')}:last_number"


def test_set_reaches_nested_absent_and_listed_settings():
    overrides = ["steps=4", "algorithm.learningRate=1e-4", "checkpoint.keep=7", "reward.functions[0].weight=2"]
    spec = load_run(DEMO, overrides).spec
    assert (spec.steps, spec.algorithm.learning_rate, spec.algorithm.group_size) == (4, 1e-4, 8)
    assert (spec.checkpoint.keep, spec.reward.functions[0].weight) == (7, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(DEMO.read_text())
    saved = f"---\n{DEMO.read_text()}\n  checkpoint:\n    # keep: 3\n".replace("\n", "\r\n")
    (tmp_path / "saved.yaml").write_bytes(saved.encode(encoding))
    assert load_run(tmp_path / "saved.yaml") == load_run(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.group_size=4", "unknown key spec.algorithm.group_size; did you mean 'groupSize'?"),
        ("reward.functions.0.pyton=a", "unknown key spec.reward.functions[0].pyton; did you mean 'python'?"),
        ("model={nme: a}", "unknown key spec.model.nme; did you mean 'name'?"),
        ("model=gpt2", "spec.model must be a block with keys from: name"),
        ("sampling.topP=0.7", "spec.sampling.topP: must be 1 for training"),  # Pitfall 1.
        ("sampling.temperature=0", "spec.sampling.temperature"),
        ("algorithm.learningRate=.nan", "spec.algorithm.learningRate"),
        ("steps=true", "spec.steps"),
        ("steps", "expected PATH=VALUE"),
        ("steps.more=1", "no such place"),
        ("reward.functions.3.weight=1", "no such place"),
        ("reward.functions=[{python: rewards.py}]", "must look like FILE.py:function"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(BadInputError, match=re.escape(message)):
        load_run(DEMO, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: 1\nb: 2\na: 3", "line 3: the key 'a' appears twice"), ("a: 1\n\tb: 2", "line 2"), ("", "one TrainingRun")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(BadInputError, match=message):
        load_run(tmp_path / "run.yaml")


def test_the_schema_has_no_unions_but_optional_fields():
    sections = TrainingRun.model_json_schema()["$defs"].values()
    unions = [field["anyOf"] for section in sections for field in section["properties"].values() if "anyOf" in field]
    assert unions
    assert all(len(union) == 2 and {"type": "null"} in union for union in unions)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (1 << 20) + "\n", "over 1 MiB"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9)), "20,000 values"),
        ("a: &a [*a]", "within its own anchor"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=["large", "aliases", "a cycle", "deep"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(BadInputError, match=message):
        load_run(tmp_path / "run.yaml")
