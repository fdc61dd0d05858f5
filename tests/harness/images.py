"""Builds the images of a test cluster, the project's own Dockerfile among them, with no registry."""

import hashlib
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from tests.harness import nvidia
from tests.harness.tools import (
    CACHE,
    DEBIAN,
    REPO,
    cached,
    debian_programs,
    exclusively,
    run,
    system_packages,
)
from tests.waiting import eventually

DRIVER = "localhost/draplugin:test"
# Debian with Python and nothing of NVIDIA's: the Dockerfile's base, and a plain image for workloads.
PLAIN = "localhost/debian-python:test"
BUSYBOX = "localhost/busybox:test"
_ON_EVERY_NODE = (BUSYBOX, PLAIN, DRIVER)
# The rest are loaded only by the tests that use them.
WITH_HOOK = "localhost/draplugin:with-hook"
# Each is tagged with its commit.
FIRST_RELEASE = "localhost/draplugin:982c95b"
LAST_RELEASE = "localhost/draplugin:cc789d8"
# The plain image with the X libraries that NVIDIA's Vulkan driver links to, and an old libcuda in the loader's cache.
WORKLOAD = "localhost/workload:test"
_TOOLKIT = "localhost/toolkit:test"


def buildah(*arguments):
    storage = CACHE / "buildah"
    environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}
    return run("buildah", "--root", storage / "root", "--runroot", storage / "run", *arguments, env=environment).strip()


def _from_tree(name, tree, *config):
    container = buildah("from", "scratch")
    buildah("add", container, tree, "/")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *config, container)
    buildah("commit", "--rm", container, name)
    shutil.rmtree(tree)


def _save(name, directory):
    buildah("push", name, f"docker-archive:{directory}/image.tar:{name}")


def _plain(directory):
    tree = directory / "tree"
    run("mmdebstrap", "--variant=apt", "--include=python3,python3-venv,ca-certificates", DEBIAN, tree)
    # pip in the build must reach the same index as pip on this machine, and trust the same certificates.
    settings = dict(line.split("=", 1) for line in run(sys.executable, "-m", "pip", "config", "list").splitlines())
    index = settings.get(":env:.index-url") or settings.get("global.index-url")
    bundle = "etc/ssl/certs/ca-certificates.crt"
    if (trusted := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile) and Path(trusted).exists():
        shutil.copy(trusted, tree / bundle)
    index_line = f"index-url = {index.strip(chr(39))}\n" if index else ""
    (tree / "etc/pip.conf").write_text(f"[global]\ncert = /{bundle}\n{index_line}")
    _from_tree(PLAIN, tree)
    _save(PLAIN, directory)


def _busybox(directory):
    busybox = debian_programs() / "busybox"
    (binaries := directory / "tree/bin").mkdir(parents=True)
    shutil.copy(busybox, binaries)
    for applet in set(run(busybox, "--list").split()) - {"busybox"}:
        (binaries / applet).symlink_to("busybox")
    # It doubles as the pause image, which has to reap orphans; `wait` does.
    _from_tree(BUSYBOX, directory / "tree", "--cmd", "sh -c 'trap exit TERM; sleep 2147483647 & wait'")
    _save(BUSYBOX, directory)


def _build(name, context, directory, *arguments):
    flags = (f"--build-arg={argument}" for argument in (f"BASE={PLAIN}", *arguments))
    buildah("bud", "--layers", "--pull-never", *flags, "-t", name, context)
    _save(name, directory)


def _driver(directory):
    _build(DRIVER, REPO, directory, "TOOLKIT=none")


def _with_hook(directory):
    (programs := directory / "tree/artifacts/rpm/usr/bin").mkdir(parents=True)
    (directory / "tree/licenses").mkdir()
    shutil.copy(nvidia.HOOK, programs / "nvidia-cdi-hook")
    _from_tree(_TOOLKIT, directory / "tree")
    _build(WITH_HOOK, REPO, directory, f"TOOLKIT={_TOOLKIT}")


def _released(name, *arguments):
    commit = name.partition(":")[2]

    def build(directory):
        run("git", "-C", REPO, "archive", f"--output={directory}/source.tar", commit)
        shutil.unpack_archive(directory / "source.tar", directory / "source")
        _build(name, directory / "source", directory, *arguments)

    return cached(f"image-release-{commit}", build)


def _workload(directory):
    run("mmdebstrap", "--variant=apt", "--include=python3,libxext6", DEBIAN, tree := directory / "tree")
    nvidia.compile_library(os.devnull, tree / "usr/local/cuda/compat/libcuda.so.470.1", "libcuda.so.1")
    # As vLLM's image does.
    run("chroot", tree, "/sbin/ldconfig", "/usr/local/cuda/compat")
    _from_tree(WORKLOAD, tree)
    _save(WORKLOAD, directory)


def _source_digest():
    files = [
        REPO / "Dockerfile",
        REPO / "pyproject.toml",
        *REPO.glob("requirements/*"),
        *REPO.glob("draplugin/**/*.py"),
    ]
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(bytes(file.relative_to(REPO)) + file.read_bytes())
    return digest.hexdigest()[:12]


def _of_this_source(kind, digest, build):
    built = cached(f"image-{kind}-{digest}", build)
    # A few are kept, since another checkout may be about to load one.
    for old in sorted(CACHE.glob(f"image-{kind}-*/"), key=os.path.getmtime)[:-3]:
        if old != built:
            shutil.rmtree(old)
    return built


def directory_of(name):
    """It has image.tar, and for a released version its source too."""
    system_packages()
    with exclusively("images"):
        plain = cached("image-plain", _plain)
        return {
            PLAIN: lambda: plain,
            BUSYBOX: lambda: cached("image-busybox", _busybox),
            DRIVER: lambda: _of_this_source("driver", _source_digest(), _driver),
            WITH_HOOK: lambda: _of_this_source("hook", _source_digest() + nvidia.digest(nvidia.HOOK), _with_hook),
            FIRST_RELEASE: lambda: _released(FIRST_RELEASE),
            LAST_RELEASE: lambda: _released(LAST_RELEASE, "TOOLKIT=none"),
            WORKLOAD: lambda: cached("image-workload", _workload),
        }[name]()


def _unpack(directory):
    """This containerd only unpacks: it has no CRI, and all of its files are in the directory."""
    programs, address = debian_programs(), directory / "socket"
    (settings := directory / "containerd.toml").write_text(
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]'
    )
    places = [f"--root={directory}/root", f"--state={directory}/state", f"--address={address}", f"--config={settings}"]
    with subprocess.Popen([programs / "containerd", "--log-level=error", *places]) as daemon:
        try:
            eventually(address.exists, "the containerd that unpacks")
            for name in _ON_EVERY_NODE:
                archive = directory_of(name) / "image.tar"
                run(programs / "ctr", f"--address={address}", "-n", "k8s.io", "images", "import", archive)
        finally:
            daemon.terminate()


def unpacked():
    """A root directory for containerd, with the images that every node has."""
    with exclusively("unpacked"):
        return _of_this_source("unpacked", _source_digest(), _unpack) / "root"


def give_to_containerd(root):
    """Makes its root directory, of links where it can."""
    source = unpacked()
    root.parent.mkdir(parents=True, exist_ok=True)
    can_link = source.stat().st_dev == root.parent.stat().st_dev
    run("cp", "--archive", *(["--link"] if can_link else []), source, root)
    # These are the only files that containerd changes in place.
    for database in source.glob("*/*.db"):
        (copy := root / database.relative_to(source)).unlink()
        shutil.copy(database, copy)
