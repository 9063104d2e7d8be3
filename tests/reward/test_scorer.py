"""Rewards, scored in a child process as the service does it."""

import asyncio
import json
import math

import psutil
import pytest

from headway.episodes.group import Episode, Group, Segment
from headway.episodes.outcome import DrawFailedError, Outcome
from headway.reward.scorer import Scorer
from headway.spec.models import Reward
from tests.support.runs import is_gone, wait_until


def group(replies, **row):
    segments = [Segment.given([1]), *(Segment.sampled(0, [n, 9], [0, 0], [0, 0]) for n in range(len(replies)))]
    episodes = [Episode(n, True, [{"role": "assistant", "content": text}]) for n, text in enumerate(replies, 1)]
    return Group(segments, episodes, {"prompt": "p"} | row)


def score(functions, *groups, **settings):
    """For each group, its rewards with None for NaN, or its failure."""

    async def scenario():
        scorer, results = Scorer(Reward.model_validate({"functions": functions, **settings})), []
        for each in groups:
            try:
                results.append([None if math.isnan(reward) else reward for reward in (await scorer.score(each))[0]])
            except DrawFailedError as error:
                results.append(error)
        scorer.close()
        return results

    return asyncio.run(scenario())


@pytest.fixture
def python(tmp_path):
    def write(source, name="f", **entry):
        (tmp_path / f"{name}.py").write_text(source)
        return {"python": f"{tmp_path}/{name}.py:{name}", **entry}

    return write


def test_math_inside_the_service():
    """The first case is pitfall 24."""
    cases = [
        (r"So it is \boxed{\frac{1}{3}}.", r"\frac{1}{3}", 1),
        (r"\boxed{\frac{1}{4}}", r"\frac{1}{3}", 0),
        ("She makes 18 dollars.", "9 * 2 = $<<9*2=18>>18 a day.\n#### 18", 1),
        ("#### 42\n" + "And 7 more words follow here. " * 14, "42", 1),
        ("#### 1. Add\nThat makes 42", 42, 1),
        ("#### 1,000", "1000", 1),
        ("It is 1000", "#### 1,000", 1),
        ("It is -3", "#### -3", 1),
        ("142", "42", 0),
        ("0", 0, 1),
        (r"\boxed{\frac{1}{100000}}", 0.00001, 1),
        (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"<think>\boxed{42}", "42", 0),
        (r"<think>\boxed{41}</think> 42", "42", 1),
        ("", "42", 0),
    ]
    rewards = score([{"name": "math"}], *(group([reply], answer=answer) for reply, answer, _ in cases))
    assert rewards == [[expected] for _, _, expected in cases]


@pytest.mark.parametrize("prompt", ["p", [{"role": "user", "content": "p"}]])
def test_a_function_is_called_as_trl_calls_it(python, tmp_path, prompt, monkeypatch):
    monkeypatch.setenv("HEADWAY_REDIS", "secret")
    source = f"""
import json, os
def f(**arguments):
    print("noise on stdout")
    json.dump(arguments | dict(leak=os.environ.get("HEADWAY_REDIS")), open({str(tmp_path / "seen")!r}, "w"))
    return [1, False]
"""
    assert score([python(source)], group(["a", "b"], prompt=prompt, meta={"n": "007"})) == [[1, 0]]
    replies = ["a", "b"] if prompt == "p" else [[{"role": "assistant", "content": text}] for text in "ab"]
    assert json.loads((tmp_path / "seen").read_text()) == {
        "prompts": [prompt] * 2,
        "completions": replies,
        "completion_ids": [[0, 9], [1, 9]],
        "meta": [{"n": "007"}] * 2,
        "leak": None,
    }


def test_functions_are_weighted_may_be_async_and_may_import_their_neighbours(python, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUES = [2, None, None]")
    first = python("from neighbour import VALUES\nasync def f(completions): return VALUES", weight=0.5)
    second = python("def json(completions, **rest): return (10, 10, None)", "json")
    assert score([first, second], group(["a", "b", "c"], other=1)) == [[11, 10, None]]


def test_an_answer_that_cannot_be_scored_is_left_out_and_not_scored_zero(python):
    """Pitfall 27."""
    function = python("def f(completions): return [float(text) for text in completions]")
    some, none = score([function], group(["1", "oops", "nan", "inf", "0"]), group(["oops", "oops"]))
    assert some == [1, None, None, None, 0]
    assert none.outcome == Outcome.REWARD_ERROR
    assert "f.py" in str(none)
    assert "ValueError" in str(none)


@pytest.mark.parametrize(
    ("result", "outcome", "cause"),
    [
        ("[None, None]", Outcome.NO_REWARD, "returned None"),
        ("[1]", Outcome.REWARD_ERROR, "a list of 2 rewards"),
        ("1.0", Outcome.REWARD_ERROR, "a list of 2 rewards"),
        ("__import__('os')._exit(1)", Outcome.REWARD_ERROR, "ended its own process"),
    ],
)
def test_a_group_with_no_reward_says_why(python, result, outcome, cause):
    (error,) = score([python(f"def f(completions): return {result}")], group(["a", "b"]))
    assert error.outcome == outcome
    assert cause in str(error)


def test_a_function_that_hangs_is_killed_with_what_it_started(python, tmp_path, capfd):
    """Pitfall 25."""
    source = f"""
import subprocess
def f(completions):
    if completions == ["hang"]:
        child = subprocess.Popen(["sleep", "600"])
        with open({str(tmp_path / "pid")!r}, "w") as file:
            file.write(str(child.pid))
        child.wait()
    return [1]
"""
    hung, fine = score([python(source)], group(["hang"]), group(["fine"]), timeoutSeconds=2)
    assert "no answer within 2 s" in str(hung)
    assert fine == [1]
    assert 'f.py", line 8 in f' in capfd.readouterr().err
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), 10)


def test_what_a_function_prints_or_returns_has_a_limit(python, capfd):
    source = """
import itertools, time
def f(completions):
    print(completions[0] * (5 << 20))
    time.sleep(0.1)
    return itertools.repeat(1) if completions == ["y"] else [1]
"""
    fine, endless = score([python(source)], group(["x"]), group(["y"]))
    assert fine == [1] and "must return a list of 1 rewards" in str(endless)
    log = capfd.readouterr().err
    assert log.count("printed over 1 MiB") == 2 and 2 << 20 < len(log) < 1000 + (2 << 20)


def test_a_traceback_that_quotes_a_key_hides_it(python, monkeypatch, capfd):
    monkeypatch.setenv("JUDGE_TOKEN", "a-token-of-the-user")
    monkeypatch.setenv("JUDGE_URL", "https://user:pass%2Fword@judge.test")
    source = """
import os, time
def f(completions):
    for piece in ("the key is a-token-", "of-the-user\\n"):
        print(piece, end="")
        time.sleep(0.1)
    raise OSError(os.environ['JUDGE_TOKEN'], os.environ['JUDGE_URL'])
"""
    (failure,) = score([python(source)], group(["x"]))
    assert "the key is [hidden]\n" in capfd.readouterr().err
    assert str(failure).endswith("[hidden]] https://user:[hidden]@judge.test")
