"""Whole runs, on real processes, with a tiny model."""

import gzip
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest
import redis
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from headway.runtime.storage.format import FORMAT_VERSION
from tests.support.calls import answers_to_every_call
from tests.support.runs import (
    HEADWAY,
    assert_each_step_and_draw_once,
    headway,
    is_gone,
    lines,
    running,
    services,
    wait_for_step,
    wait_until,
)
from tests.support.specs import GATED, SYNCHRONOUS, write_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
INDISCREET = """
import os
print({name: value for name, value in os.environ.items() if "HEADWAY" in name or "JUDGE" in name})
"""
LETTERS = """
def coin(completions, **columns):
    return [sum(letter.isascii() and letter.isalpha() for letter in text) / 8 for text in completions]
"""
NOTE_THREADS = """
import pathlib, sys, threading

if role := {"trainer", "rollout"}.intersection(sys.orig_argv):
    import torch

    note = lambda *_: pathlib.Path(__file__).with_name(f"{min(role)}.{threading.get_native_id()}").touch()
    torch.nn.modules.module.register_module_forward_pre_hook(note)
"""


def test_each_service_runs_its_model_on_one_thread(tmp_path, tiny_model):
    """A second one would slow every operation; see `cores.compute`."""
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(NOTE_THREADS)
    run = write_run(tmp_path, tiny_model(), steps=2)
    result = headway("run", run, "--set=model.gpuKernels=false", cwd=tmp_path, env=os.environ | {"PYTHONPATH": hooks})
    assert result.returncode == 0, result.stderr
    assert sorted(path.stem for path in hooks.glob("*.[0-9]*")) == ["rollout", "trainer"]


def test_a_model_learns_asynchronously_and_loads_in_transformers(tmp_path, tiny_model):
    algorithm = {"groupSize": 8, "promptsPerStep": 4, "learningRate": 5e-3}
    run, out = write_run(tmp_path, tiny_model(), rewards=LETTERS, algorithm=algorithm, steps=40), tmp_path / "runs/test"
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory is on the path')")
    command = [Path(HEADWAY[0]).with_name("headway"), "run", run, "--set", "trainer.profileSteps=[2]"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    (trace,) = (out / "traces").iterdir()
    operations = {event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert trace.name == "step-000002.json.gz" and {"aten::mm", "aten::_fused_adamw_"} <= operations

    *steps, last = result.stdout.decode().splitlines()
    pattern = r"step (\d+)/40  reward \S+  tokens/s \S+  staleness \S+  async ratio \S+  time left \d:\d\d:\d\d"
    assert [int(re.fullmatch(pattern, line)[1]) for line in steps] == list(range(1, 41))
    assert last.endswith("The model is in runs/test/model")
    assert_each_step_and_draw_once(out, 40)
    metrics = lines(out / "metrics.jsonl")
    assert sum(line["reward"] for line in metrics[-5:]) > 2 * sum(line["reward"] for line in metrics[:5])
    assert 0 < max(line["version_gap_max"] for line in metrics) <= 5
    assert json.loads((out / "result.json").read_text())["outcome"] == "succeeded"
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == [
        "step-000030-owner-1",
        "step-000040-owner-1",
    ]

    tokenizer, model = AutoTokenizer.from_pretrained(out / "model"), AutoModelForCausalLM.from_pretrained(out / "model")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is 1 + 1?"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0, -8:])
    assert sum(letter.isascii() and letter.isalpha() for letter in reply) >= 6


def test_a_synchronous_run_with_long_prompts_few_rows_and_a_second_start(tmp_path, tiny_model):
    """Pitfalls 21, 22 and 29."""
    rows = [{"question": "short"}, {"question": "long " * 100}, {"question": "brief"}]
    run, out = write_run(tmp_path, tiny_model("granite"), rows, adaptiveAsync=SYNCHRONOUS), tmp_path / "out"
    result = headway("run", run, "--output", out)
    assert result.returncode == 0, result.stderr
    assert "skipped" in result.stdout
    assert_each_step_and_draw_once(out, 4)
    assert {(each["row"], each["outcome"]) for each in lines(out / "groups.jsonl")} == {
        (0, "trained"),
        (1, "prompt_too_long"),
        (2, "trained"),
    }
    assert {(line["version_gap_max"], line["async_ratio"]) for line in lines(out / "metrics.jsonl")} == {(0, 0)}

    def contents():
        return {path: path.stat().st_mtime_ns for path in out.rglob("*")}

    before, again = contents(), headway("run", run, "--output", out)
    assert (again.returncode, contents()) == (0, before)
    assert "already finished" in again.stdout
    changed = headway("run", run, "--output", out, "--set", "seed=1", "--set", "steps=5")
    assert (changed.returncode, contents()) == (2, before)
    assert "another seed" in changed.stderr
    (tmp_path / "other.jsonl").write_text('{"question": "other"}')
    assert "another data.train" in headway("run", run, "--output", out, "--set", "data.train=other.jsonl").stderr

    assert headway("run", run, "--output", out, "--set", "steps=5").returncode == 0
    assert_each_step_and_draw_once(out, 5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rows": [{"prompt": "x" * 300}] * 3}, "none of the 3 rows can be used"),
        ({"rewards": "def coin(completions): return 1 / 0"}, "ZeroDivisionError"),
        ({"rewards": "def coin(completions):\n    while True: pass", "stallSeconds": 12}, "no reward arrived"),
    ],
)
def test_a_run_that_cannot_train_fails_with_the_cause(tmp_path, tiny_model, settings, cause):
    """Pitfalls 23 and 29."""
    out = tmp_path / "out"
    result = headway("run", write_run(tmp_path, tiny_model(), **settings), "--output", out)
    assert result.returncode == 1
    assert cause in result.stderr
    recorded = json.loads((out / "result.json").read_text())
    assert (recorded["outcome"], lines(out / "metrics.jsonl"), (out / "model").exists()) == ("failed", [], False)
    assert cause in recorded["cause"]


def test_each_way_of_stopping_resumes_with_each_step_and_draw_once(tmp_path, tiny_model):
    run = write_run(tmp_path, tiny_model(), rewards=GATED, steps=40, checkpoint={"everySteps": 1000})
    out, saved = tmp_path / "out", 0
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        (tmp_path / "hold_at").write_text(str(saved + 3))
        with running(run, "--output", out) as launcher:
            wait_for_step(launcher, out, saved + 3)
            assert "another `headway run` is using" in headway("run", run, "--output", out).stderr
            children = psutil.Process(launcher.pid).children(recursive=True)
            scratch = Path(psutil.Process(services(out)["trainer"]["pid"]).environ()["HEADWAY_FILE"]).parent
            if number == signal.SIGTERM:  # The reader of a pipe often goes first, as `tee` does.
                launcher.stderr.close()
            os.killpg(launcher.pid, number)
            assert launcher.wait() == status
            wait_until(lambda children=children: all(map(is_gone, children)), 10)
            assert not scratch.exists()
            if number != signal.SIGKILL:
                result = json.loads((out / "result.json").read_text())
                assert result["outcome"] == "stopped"
                assert result["step"] == len(lines(out / "metrics.jsonl")) >= saved + 3
                assert launcher.stderr.closed or "Traceback" not in launcher.stderr.read()
                saved = result["step"]

    (tmp_path / "hold_at").write_text("1000")
    result = headway("run", run, "--output", out)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"step {saved + 1}/40")
    assert_each_step_and_draw_once(out, 40)


def test_every_process_serves_only_this_machine_and_only_those_who_have_the_secret(tmp_path, tiny_model):
    run, out = write_run(tmp_path, tiny_model(), rewards=GATED + INDISCREET, steps=6), tmp_path / "out"
    (tmp_path / "hold_at").write_text("3")
    with running(run, "--output", out, env=os.environ | {"JUDGE_API_KEY": "sk-of-the-user"}) as launcher:
        wait_for_step(launcher, out, 3)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for name in ("controller", "rollout-0", "reward-0", "trainer"):
            url = services(out)[name]["url"]
            assert [opener.open(url + path).status for path in ("/healthz", "/readyz")] == [200, 200]
            assert re.search(r"^headway_\w+_total\S* [1-9]", opener.open(url + "/metrics").read().decode(), re.M)
        children = psutil.Process(launcher.pid).children(recursive=True)
        listening = [each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * 4

        wiring = psutil.Process(services(out)["trainer"]["pid"]).environ()
        secret, scratch = wiring["HEADWAY_SECRET"], Path(wiring["HEADWAY_FILE"]).parent
        assert {path.name for path in scratch.iterdir() if path.is_socket()} == {"controller", "trainer", "redis"}
        for other in (None, "", "another run's", secret[:-1], secret + "0"):
            for role in ("controller", "trainer"):
                assert answers_to_every_call(f"unix:{scratch}/{role}", other) == {grpc.StatusCode.UNAUTHENTICATED}
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(unix_socket_path=str(scratch / "redis"), password=other, protocol=2, retry=None).dbsize()
        assert grpc.StatusCode.UNAUTHENTICATED not in answers_to_every_call(f"unix:{scratch}/trainer", secret)
        assert redis.Redis(unix_socket_path=str(scratch / "redis"), password=secret).dbsize()
        commands = [" ".join(child.cmdline()) for child in children]
        (tmp_path / "hold_at").write_text("1000")
        shown = launcher.communicate()
    assert launcher.returncode == 0, shown
    written = "".join([*shown, *commands, *(p.read_text("latin-1") for p in out.rglob("*") if p.is_file())])
    assert secret not in written and "sk-of-the-user" not in written
    assert "'JUDGE_API_KEY': '[hidden]'" in written and "'HEADWAY_" not in written


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_folder_of_each_format_resumes(tmp_path, version):
    """The one that has checksums has its newest checkpoint damaged first."""
    out = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "out")
    history = {log: lines(out / log) for log in ("metrics.jsonl", "groups.jsonl")}
    assert json.loads((out / "run.json").read_text())["format"] == version
    sound = 4 if version == 1 else 2
    if version > 1:
        with (out / "checkpoints/step-000004-owner-1/model/model.safetensors").open("r+b") as weights:
            weights.seek(-9, os.SEEK_END)
            weights.write(b"rot")
    result = headway("run", FIXTURES / "run.yaml", "--output", out, "--set", "steps=8")
    assert result.returncode == 0 and result.stdout.startswith(f"step {sound + 1}/8"), result.stderr
    assert ("model.safetensors fails its checksum. Going back" in result.stderr) == (version > 1)
    assert_each_step_and_draw_once(out, 8)
    for log, before in history.items():
        assert [line for line in lines(out / log) if line["step"] <= sound] == before[: len(before) * sound // 4]
    moments = load_file(out / "checkpoints/step-000008-owner-2/optimizer.safetensors")
    assert {int(tensor) for name, tensor in moments.items() if name.endswith("/step")} == {8}


def test_several_replicas_on_the_users_own_redis_which_is_emptied_midway(tmp_path, tiny_model, redis_url):
    replicas = {"rollout": {"replicas": 2}, "reward": {"functions": [{"python": "rewards.py:coin"}], "replicas": 2}}
    run = write_run(tmp_path, tiny_model(), rewards=GATED, steps=20, redis={"url": redis_url}, **replicas)
    out, client = tmp_path / "out", redis.Redis.from_url(redis_url)
    (tmp_path / "hold_at").write_text("3")
    with running(run, "--output", out) as launcher:
        wait_for_step(launcher, out, 3)
        assert "redis" not in services(out)
        assert client.keys("headway:*")
        client.flushall()
        client.set("theirs", "kept")
        (tmp_path / "hold_at").write_text("1000")
        _, messages = launcher.communicate()
    assert launcher.returncode == 0, messages
    assert_each_step_and_draw_once(out, 20)
    assert client.keys() == [b"theirs"]


def test_a_checkpoint_that_cannot_be_written_on_ctrl_c_is_a_failure(tmp_path, tiny_model):
    run, out = write_run(tmp_path, tiny_model(), rewards=GATED, steps=9), tmp_path / "out"
    (tmp_path / "hold_at").write_text("1")
    with running(run, "--output", out) as launcher:
        wait_for_step(launcher, out, 1)
        (out / "checkpoints").write_text("in the way")
        launcher.send_signal(signal.SIGINT)
        _, messages = launcher.communicate()
    assert launcher.returncode == 1
    assert "cannot write the checkpoint" in messages


def test_a_terminal_gets_the_live_view(tmp_path, tiny_model):
    ours, theirs = pty.openpty()
    command = [*HEADWAY, "run", write_run(tmp_path, tiny_model()), "--output", tmp_path / "[bold]out"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as launcher:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error, and macOS with an empty read.
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert launcher.returncode == 0
    shown = ("Loading: ", "step 4/4", "time left", "reward", "tokens/s", "staleness", "async ratio", "[bold]out/model")
    assert [text for text in shown if text not in screen.decode()] == []
