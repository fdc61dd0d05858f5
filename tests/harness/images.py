"""Builds the images of a test cluster, the project's own Dockerfile among them, with no registry."""

import hashlib
import os
import shutil
import ssl
import sys
from pathlib import Path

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

DRIVER = "localhost/draplugin:test"
# Debian with Python and nothing of NVIDIA's: the Dockerfile's base, and a plain image for workloads.
PLAIN = "localhost/debian-python:test"
BUSYBOX = "localhost/busybox:test"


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


def _driver(directory):
    buildah("bud", "--layers", "--pull-never", "--build-arg", f"BASE={PLAIN}", "-t", DRIVER, REPO)
    _save(DRIVER, directory)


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


def archives():
    system_packages()
    with exclusively("images"):
        built = [cached("image-busybox", _busybox), cached("image-plain", _plain)]
        built.append(cached(f"image-driver-{_source_digest()}", _driver))
        # A few are kept, since another checkout may be about to load one.
        for old in sorted(CACHE.glob("image-driver-*/"), key=os.path.getmtime)[:-3]:
            if old not in built:
                shutil.rmtree(old)
    return [directory / "image.tar" for directory in built]
