"""The workflows and the scripts that they call, as far as that goes with no GitHub and no Docker."""

import os
import re
import tarfile

import pytest

import draplugin
from tests.chart.rendering import pod, rendered
from tests.harness import tools

WORKFLOWS = sorted((tools.REPO / ".github/workflows").iterdir())


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda file: file.name)
def test_actionlint(workflow):
    shellcheck = f"-shellcheck={tools.linters() / 'shellcheck'}"
    assert tools.run(tools.linters() / "actionlint", shellcheck, workflow, cwd=tools.REPO) == ""


def test_shellcheck():
    scripts = sorted(tools.REPO.glob("hack/*sh"))
    assert tools.run(tools.linters() / "shellcheck", "--shell=bash", "-x", *scripts, cwd=tools.REPO) == ""
    assert tools.run(tools.linters() / "shellcheck", "--shell=sh", tools.REPO / "charts/draplugin/supervise.sh") == ""


def test_what_the_workflows_call_exists():
    text = "".join(workflow.read_text() for workflow in WORKFLOWS)
    makefile = (tools.REPO / "Makefile").read_text()
    targets = set(re.findall(r"\bmake ([\w-]+)", text))
    assert {"test", "kind", "kind-uninstall"} <= targets
    assert targets <= set(re.findall(r"^([\w-]+):", makefile, re.M))
    scripts = re.findall(r"hack/[\w-]+\.sh", text + makefile)
    assert [script for script in scripts if not os.access(tools.REPO / script, os.X_OK)] == []


def package(version, directory):
    with_helm = os.environ | {"PATH": f"{tools.helm(4).parent}:{os.environ['PATH']}"}
    tools.run(tools.REPO / "hack/package-chart.sh", version, "ghcr.io/example/gpus", directory, env=with_helm)
    return directory / f"draplugin-{version}.tgz"


def test_a_released_chart_installs_the_released_image(tmp_path):
    archive = package(draplugin.__version__, tmp_path)
    objects = rendered(chart=archive)
    images = {pod(objects, part)["containers"][0]["image"] for part in ("driver", "shim", "retirer")}
    assert images == {f"ghcr.io/example/gpus:{draplugin.__version__}"}
    with tarfile.open(archive) as files:
        assert {"draplugin/LICENSE", "draplugin/presets/gke.yaml"} <= set(files.getnames())


def test_a_tag_that_is_not_the_charts_version_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"Chart\.yaml is not 99\.0\.0"):
        package("99.0.0", tmp_path)
    assert list(tmp_path.iterdir()) == []
