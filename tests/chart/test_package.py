"""The package as people install it, rather than as the checkout has it."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness import tools

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, env={"PATH": "/usr/local/bin:/usr/bin:/bin"}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, tools.REPO, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(_):
    if not (tools.REPO / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{tools.REPO.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_demo_from_another_folder(tmp_path, source):
    home, python = tmp_path / "venv", tmp_path / "venv/bin/python"
    venv.create(home, symlinks=True)
    # This lends it our dependencies. It does not lend the checkout, since a .pth file's own .pth files are not read.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", source(tmp_path), cwd=tmp_path)

    assert run(python, "-c", "import draplugin; print(draplugin.__file__)", cwd=tmp_path).startswith(str(packages))
    assert "Released training" in run(home / "bin/draplugin", "demo", cwd=tmp_path)
    assert run(home / "bin/kubectl-draplugin", "--version", cwd=tmp_path).startswith("draplugin ")
