import os

import pytest

from draplugin.cli import main
from tests.fast.helpers import TestNode

# pytest loads readline, which exports a width. Tables would be fitted to that.
os.environ["COLUMNS"] = "0"


@pytest.fixture
def node():
    with TestNode() as node:
        yield node


@pytest.fixture
def command(node, capsys):
    """Runs a draplugin command on the node. Checks its exit code, and returns what it printed."""

    def run(*arguments, exit_code=0):
        capsys.readouterr()
        actual = main([*arguments, f"--kubelet-dir={node.paths.kubelet_dir}"])
        printed = "".join(capsys.readouterr())
        assert actual == exit_code, printed
        return printed

    return run


def pytest_addoption(parser):
    parser.addoption("--k8s", default="1.34.3", help="the real cluster's Kubernetes: a version, or a directory")
    parser.addoption("--kubelets", default="", help="the same for its kubelets, if they are to be older")
    parser.addoption("--containerd", default="1", help="its containerd: 1, 2, or a directory with the programs")
