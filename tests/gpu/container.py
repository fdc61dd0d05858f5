"""Runs a command as a container with a CDI spec would: `unshare -m python -m tests.gpu.container SPEC COMMAND...`.

The image is an overlay of this machine, less its NVIDIA files, so nothing that happens in it reaches the machine.
"""

import ctypes
import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from draplugin.gpu.host_files.root import Root
from tests.harness.tools import REPO
from tests.harness.tools import run as run_on_host

_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC = 0x1, 0x20, 0x1000, 0x4000
_PR_CAPBSET_DROP = 24
_OF_THE_DRIVER = re.compile(r"libcuda\.so|libcudadebugger|libnvcuvid|libnvoptix|nvoptix\.bin|.*nvidia")
_USUAL_PLACES = (
    "usr/*bin",
    "etc/OpenCL/vendors",
    *(f"{top}/{rest}" for top in ("etc", "usr/share") for rest in ("vulkan/*", "glvnd/*", "egl/*", ".")),
)
libc = ctypes.CDLL(None, use_errno=True)


def run(spec, *command, keep=()):
    """`keep` are directories that the command needs, and that may be mounts of their own."""
    request = json.dumps({"spec": spec, "keep": [str(path) for path in (REPO, sys.prefix, sys.base_prefix, *keep)]})
    start = ["unshare", "--mount", sys.executable, "-m", __name__, *map(str, command)]
    return subprocess.run(start, input=request, cwd=REPO, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def mount(source, target, kind=None, flags=0, options=None):
    words = (word and os.fsencode(word) for word in (source, target, kind))
    if libc.mount(*words, ctypes.c_ulong(flags), options and options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def bind(image, source, target, *, read_only):
    (place := image.local(image.resolve(target))).parent.mkdir(parents=True, exist_ok=True)
    if not place.exists():
        place.mkdir() if os.path.isdir(source) else place.touch()
    mount(source, place, flags=_MS_BIND | _MS_REC)
    if read_only:
        mount(None, place, flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY)


def make_image(scratch, keep):
    mount("tmpfs", scratch, "tmpfs")
    for name in ("upper", "work", "rootfs"):
        (scratch / name).mkdir()
    image = Root(scratch / "rootfs")
    mount("overlay", image.here, "overlay", options=f"lowerdir=/,upperdir={scratch}/upper,workdir={scratch}/work")
    hide_nvidia_files(image)
    for directory in ("/dev", "/run"):
        mount("tmpfs", image.local(directory), "tmpfs")
    for path in ("/proc", "/sys", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
        bind(image, path, path, read_only=False)
    image.local("/dev/shm").mkdir()
    for path in keep:
        if os.stat(path).st_dev != os.stat("/").st_dev:
            bind(image, path, path, read_only=True)
    return image


def hide_nvidia_files(image):
    cached = run_on_host("/sbin/ldconfig", "-p")
    libraries = {image.local(image.resolve(path)) for path in re.findall(r"=> (.*)/", cached)}
    for directory in libraries.union(*map(image.here.glob, _USUAL_PLACES)):
        for file in list(directory.iterdir()) if directory.is_dir() and not directory.is_symlink() else ():
            if _OF_THE_DRIVER.match(file.name):
                shutil.rmtree(file) if file.is_dir() and not file.is_symlink() else file.unlink()
    run_on_host("/sbin/ldconfig", "-r", image.here)


def apply(image, spec):
    """Returns the environment that the spec asks for."""
    parts = [part["containerEdits"] for part in (spec, *spec["devices"])]

    def all_of(kind):
        return [each for part in parts for each in part.get(kind, [])]

    for node in all_of("deviceNodes"):
        (file := image.local(node["path"])).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(file, stat.S_IFCHR | node["fileMode"], os.makedev(node["major"], node["minor"]))
    for each in all_of("mounts"):
        bind(image, each["hostPath"], each["containerPath"], read_only="ro" in each["options"])
    (image.here.parent / "config.json").write_text(json.dumps({"root": {"path": str(image.here)}}))
    state = json.dumps({"ociVersion": "1.0.2", "id": "test", "status": "creating", "bundle": str(image.here.parent)})
    for hook in all_of("hooks"):
        environment = dict(variable.split("=", 1) for variable in hook["env"])
        run_on_host(*hook["args"], executable=hook["path"], env=environment, input=state)
    return dict(variable.split("=", 1) for variable in all_of("env"))


if __name__ == "__main__":
    request = json.load(sys.stdin)
    os.umask(0)
    image = make_image(Path("/mnt"), request["keep"])
    environment = apply(image, request["spec"])
    os.chroot(image.here)
    os.chdir(REPO)
    # With its capabilities, root's libcuda would make for itself any device node that the spec lacks.
    for capability in range(64):
        libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    basics = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    os.execvpe(sys.argv[1], sys.argv[1:], basics | environment)
