import pytest

from draplugin.cli import main
from tests.fast.helpers import TestNode


@pytest.fixture
def node():
    with TestNode() as node:
        yield node


@pytest.fixture
def command(node, capsys):
    """Runs a draplugin command on the node. The answer is what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([*arguments, f"--kubelet-dir={node.paths.kubelet_dir}"])
        return "".join(capsys.readouterr())

    return run


def pytest_addoption(parser):
    parser.addoption("--k8s", default="1.34.3", help="the Kubernetes version of the tests on a real cluster")
    parser.addoption("--containerd", default="1", help="its containerd: 1, 2, or a directory with the programs")
