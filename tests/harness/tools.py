"""Installs the programs that the tests need, once, into the user's cache directory."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draplugin-tests"
REPO = Path(__file__).parents[2]
HELM_VERSIONS = {3: "3.19.*", 4: "4.2.*"}
DEBIAN = "trixie"

_CONDA_INSTALL = """
import asyncio, os, sys, rattler
async def main(prefix, *specs):
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # Its native threads can crash an orderly exit.
"""


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{done.args} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def exclusively(name):
    """Test processes run side by side, and share the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, make):
    directory = CACHE / name
    with exclusively(name):
        if not (directory / ".complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            make(directory)
            (directory / ".complete").touch()
    return directory


def conda(name, *specs):
    return cached(name, lambda prefix: run(sys.executable, "-c", _CONDA_INSTALL, prefix, *specs))


def helm(major):
    return conda(f"helm-{major}", f"kubernetes-helm {HELM_VERSIONS[major]}") / "bin/helm"


@dataclass(frozen=True)
class Kubernetes:
    directory: Path
    version: str

    @property
    def minor(self):
        return int(self.version.split(".")[1])


@cache
def kubernetes(choice, *programs):
    """`choice` is a version that conda-forge has, or a directory that has these programs."""
    if re.fullmatch(r"v?\d+\.\d+\.\d+", choice):
        version = choice.removeprefix("v")
        prefix = conda(f"kubernetes-{version}", f"kubernetes-server=={version}", f"kubernetes-client=={version}")
        return Kubernetes(prefix / "bin", version)
    directory = Path(choice).expanduser().absolute()
    if missing := [program for program in programs if not (directory / program).is_file()]:
        raise ValueError(f"{choice!r} is not a version such as 1.34.3, nor a directory with {', '.join(missing)}")
    return Kubernetes(directory, run(directory / programs[0], "--version").split()[-1].removeprefix("v"))


def control_plane(choice):
    return kubernetes(choice, "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")


def kubelet(choice):
    return kubernetes(choice, "kubelet")


def runtime():
    return conda("runtime", "runc", "cni-plugins", "openssl")


def linters():
    return conda("linters", "actionlint 1.7.*", "shellcheck") / "bin"


def system_packages():
    apt_install({"ip": "iproute2", "mmdebstrap": "mmdebstrap", "buildah": "buildah", "gcc": "build-essential"})


def apt_install(wanted):
    """Each package whose program is missing."""
    with exclusively("apt"):
        if missing := [package for program, package in wanted.items() if not shutil.which(program)]:
            run("apt-get", "update")
            environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            run("apt-get", "install", "-y", "debian-archive-keyring", *missing, env=environment)


def _from_debian(name, packages, programs, release=DEBIAN, options=()):
    def unpack(directory):
        system_packages()
        run("mmdebstrap", "--variant=extract", *options, f"--include={packages}", release, directory / "all")
        for program in programs:
            shutil.copy(next(directory.glob(f"all/usr/*bin/{program}")), directory)
        shutil.rmtree(directory / "all")

    return cached(f"{release}-{name}", unpack)


def debian_programs():
    """Unpacked, not installed: older distributions have a containerd with no CDI."""
    programs = ("containerd", "containerd-shim-runc-v2", "ctr", "etcd", "busybox")
    return _from_debian("programs", "containerd,etcd-server,busybox-static", programs)


def containerd(choice):
    """The directory with its programs, for 1 (Debian 13's 1.7), 2 (Debian 14's) or such a directory."""
    if choice == "2":
        # Debian testing's index expires in a week, which a mirror may well lag. Its signature is still checked.
        of_any_age = ['--aptopt=Acquire::Check-Valid-Until "false"']
        programs = ("containerd", "containerd-shim-runc-v2", "ctr")
        return _from_debian("containerd", "containerd", programs, "forky", of_any_age)
    if choice != "1" and not Path(choice, "containerd").exists():
        raise ValueError(f"{choice!r} is not 1, 2 or a directory with containerd in it")
    return debian_programs() if choice == "1" else Path(choice).absolute()


def old_runc():
    """Debian 12's, which is 1.1."""
    return _from_debian("runc", "runc", ("runc",), "bookworm") / "runc"


def prometheus():
    """Unpacked, not installed: the package would start a server."""
    return _from_debian("prometheus", "prometheus,promtool", ("prometheus", "promtool"))


def read_if_there(file):
    try:
        return file.read_text(errors="replace")
    except FileNotFoundError:
        return ""
