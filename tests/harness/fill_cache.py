"""Fetches and builds what `make test` needs for its clusters: `python -m tests.harness.fill_cache 1.34.3`.

The tests would do so themselves, but all of them would wait while one processor does it.
"""

import sys

from tests.harness import host, images, nvidia, tools

if __name__ == "__main__" and not host.why_not():
    images.unpacked()
    tools.control_plane(sys.argv[1])
    tools.runtime()
    tools.containerd("2")
    nvidia.driver_root()
    for image in (images.WITH_HOOK, images.LAST_RELEASE):
        images.directory_of(image)
