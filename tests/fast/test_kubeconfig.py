"""Credentials and the default namespace come from one source, the one that kubectl would take."""

import os
import shutil
from pathlib import Path

import certifi
import pytest
import yaml
from kubernetes.config import incluster_config

from draplugin.cluster import connection, kubeconfig
from draplugin.cluster.api import Api
from draplugin.errors import Problem

OF_THE_POD = ("https://pod.invalid:443", "of-the-pod")


def write(path, name, namespace=None, current=True):
    body = {
        "current-context": name if current else "",
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"}}],
        "users": [{"name": name, "user": {"token": "secret"}}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(body))
    return path


def chosen(file=None, context=None):
    """No request is made."""
    return Api(file, context).connect().server, kubeconfig.default_namespace(file, context)


@pytest.fixture(autouse=True)
def in_a_pod(tmp_path, monkeypatch):
    (account := tmp_path / "account").write_text("of-the-pod\n")
    monkeypatch.setattr(kubeconfig, "_OF_THIS_POD", account)
    for name in ("SERVICE_TOKEN_FILENAME", "SERVICE_CERT_FILENAME"):
        monkeypatch.setattr(incluster_config, name, str(account))
    monkeypatch.setattr(connection, "SERVICE_ACCOUNT", tmp_path / "pod")
    (tmp_path / "pod").mkdir()
    for name in ("token", "ca.crt"):
        shutil.copy(account, tmp_path / "pod" / name)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "pod.invalid")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "POD_NAMESPACE"):
        monkeypatch.delenv(name, raising=False)


def test_in_a_pod_each_kubeconfig_wins_over_the_source_before(tmp_path, monkeypatch):
    assert chosen() == OF_THE_POD
    write(tmp_path / ".kube/config", "home", "h")
    assert chosen() == ("https://home.invalid", "h")
    monkeypatch.setenv("KUBECONFIG", str(write(tmp_path / "env", "env", "e")))
    assert chosen() == ("https://env.invalid", "e")
    assert chosen(write(tmp_path / "a:flag", "flag")) == ("https://flag.invalid", "default")


def test_a_pod_uses_its_account_if_no_file_chooses_a_context(tmp_path, monkeypatch):
    for value in ("", tmp_path / "missing", write(tmp_path / "idle", "idle", current=False)):
        monkeypatch.setenv("KUBECONFIG", str(value))
        assert chosen() == OF_THE_POD
    assert chosen(context="idle") == ("https://idle.invalid", "default")
    monkeypatch.setenv("POD_NAMESPACE", "set")
    assert chosen()[1] == "set"


def test_a_pod_reads_its_token_anew_for_each_request_and_needs_no_kubernetes_client(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SERVICE_ACCOUNT", tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "ca.crt").touch()
    with pytest.raises(Problem, match=r"this pod's ServiceAccount \(.*/token cannot be read"):
        Api()
    (tmp_path / "token").write_text("first\n")
    made = Api().connect()
    assert (made.server, made.client, made.authorization()) == (OF_THE_POD[0], None, "Bearer first")
    (tmp_path / "token").write_text("second")
    assert made.authorization() == "Bearer second"
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid")
    assert Api().connect().pool.proxy.host == "proxy.invalid"


def test_of_several_files_the_first_to_say_something_wins(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    write(tmp_path / "idle", "idle", current=False)
    write(tmp_path / "a", "a", "first")
    write(tmp_path / "again", "a", "second")
    write(tmp_path / "b", "b", "other")
    monkeypatch.setenv("KUBECONFIG", ":".join(f"{tmp_path}/{n}" for n in ("gone", "empty", "idle", "a", "again", "b")))
    assert chosen() == ("https://a.invalid", "first")
    assert chosen(context="b") == ("https://b.invalid", "other")
    with pytest.raises(Problem, match=r"it has no context 'c'.* a, b, idle"):
        chosen(context="c")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "there is no such file"),
        ("", "it is missing or empty"),
        ("a: 1\ntoken: secret: [", "it is not YAML, at line 2"),
        ("- a", "it is not a kubeconfig"),
        ("contexts: [7]", "it is not a kubeconfig"),
        ("kind: Config", "it has no current-context"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "bad").write_text(text)
    with pytest.raises(Problem) as refusal:
        chosen(tmp_path / "bad")
    assert str(refusal.value).startswith(f"cannot use {tmp_path}/bad ({cause})")


def test_a_kubeconfig_may_come_through_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, write(tmp_path / "piped", "piped").read_bytes())
    os.close(writer)
    assert Api(Path(f"/dev/fd/{reader}")).load().configuration.host == "https://piped.invalid"
    os.close(reader)


def test_a_relative_path_starts_from_the_file_that_has_it(tmp_path, monkeypatch):
    first = write(tmp_path / "a/config", "a")
    first.write_text(first.read_text().replace("cluster: a", "cluster: b"))
    second = write(tmp_path / "b/config", "b")
    second.write_text(second.read_text().replace("    server:", "    certificate-authority: ca.crt\n    server:"))
    shutil.copy(certifi.where(), tmp_path / "b/ca.crt")
    monkeypatch.setenv("KUBECONFIG", f"{first}:{second}")
    assert Api().load().configuration.ssl_ca_cert == str(tmp_path / "b/ca.crt")
