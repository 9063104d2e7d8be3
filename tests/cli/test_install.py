"""Headway as it is installed, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.runs import assert_each_step_and_draw_once
from tests.support.specs import write_run

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, tiny_model, source):
    copy = tmp_path / "copy"
    for folder in ("services", "operator"):
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            subprocess.run([*git, *arguments], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"

    # The dependencies are borrowed, to save downloading them. A .pth file does not bring the editable install along.
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [environment / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--ignore-installed", requirement], check=True)
    shutil.rmtree(copy)

    where = [environment / "bin/python", "-c", "import headway; print(headway.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(packages))
    # With nothing on PATH, the run can find no compiler, nor any other program of the system.
    bare = {"PATH": "", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    run = write_run(tmp_path, tiny_model())
    subprocess.run([environment / "bin/headway", "run", run], cwd=tmp_path, env=bare, check=True)
    assert_each_step_and_draw_once(tmp_path / "runs" / "test", 4)
