import http.server
import os
import subprocess
import sys
import threading

import pytest

from tests.support import tiny
from tests.support.runs import headway
from tests.support.specs import write_run


def assert_refused(result, message):
    assert result.returncode == 2, result.stderr
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.grupSize=4", "unknown key spec.algorithm.grupSize; did you mean 'groupSize'?"),
        ("adaptiveAsync.minAsyncRatio=0.95", "minAsyncRatio (0.95) is above maxAsyncRatio (0.9)"),
        ("data.train=absent.jsonl", "absent.jsonl: No such file"),
        ("data.train=empty.jsonl", "empty.jsonl is empty"),
        ("data.train=broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
        ("reward.functions=[{name: maths}]", "unknown reward function 'maths'; did you mean 'math'?"),
        ("reward.functions.0.python=rewards.py:con", "unknown reward function 'con'"),
        ("reward.functions.0.python=absent.py:f", "there is no Python file"),
        ("reward.functions.0.python=broken.py:f", "broken.py, line 2: ModuleNotFoundError"),
        ("reward.functions.0.python=needy.py:f", "needs `solution`, which is neither a column"),
        ("model.name=./absent", "unknown model"),
        ("algorithm.name=gpro", "unknown algorithm 'gpro'; did you mean 'grpo'?"),
        ("rollout.engine=other", "unknown engine 'other'"),
    ],
)
def test_bad_input_is_one_plain_message_and_nothing_is_started(tmp_path, tiny_model, override, message):
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (tmp_path / "broken.py").write_text("print('noise')\nimport no_such_package")
    (tmp_path / "needy.py").write_text("def f(completions, solution): ...")
    run = write_run(tmp_path, tiny_model())
    assert_refused(headway("run", run, "--output", tmp_path / "out", "--set", override), message)
    assert not (tmp_path / "out").exists()


def test_a_model_that_the_hub_does_not_know(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        result = headway("run", write_run(tmp_path, "nobody/nothing"), env=os.environ | local, cwd=tmp_path)
        hub.shutdown()
    assert_refused(result, "unknown model 'nobody/nothing'")


def test_messages_need_a_chat_template(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    run = write_run(tmp_path, tiny.write_model(tmp_path / "base", template=None), rows)
    assert_refused(headway("run", run, "--output", tmp_path / "out"), "has no chat template")


@pytest.mark.parametrize("url", ["unix://:hunter2@{}/absent", "unix://{}/absent?hunter2=1", "redis://:hunter2/x@h"])
def test_a_redis_url_that_does_not_work_is_refused_without_its_password(tmp_path, tiny_model, url):
    run = write_run(tmp_path, tiny_model(), redis={"url": url.format(tmp_path)})
    assert_refused(result := headway("run", run, "--output", tmp_path / "out"), "redis.url")
    assert "hunter2" not in result.stderr


def test_a_folder_with_someone_elses_model_is_not_taken(tmp_path, tiny_model):
    (tmp_path / "model").mkdir()
    assert_refused(headway("run", write_run(tmp_path, tiny_model()), "--output", tmp_path), "is not a run folder")


def test_validate_and_the_controller_never_load_torch(tmp_path, tiny_model):
    program = f"""
import sys
import headway.controller.service, headway.runtime.service, headway.cli.run
from headway.cli.main import app
app(["validate", {str(write_run(tmp_path, tiny_model()))!r}], standalone_mode=False)
print("torch" in sys.modules)
"""
    verdict, loaded = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "is valid: 4 steps of 4 prompts with 4 answers each, from 20 rows" in verdict
    assert loaded == "False"


def test_info_names_the_device_and_precision():
    (device,) = [line for line in headway("info").stdout.splitlines() if line.startswith("device")]
    assert device.endswith(("float32", "bfloat16"))
