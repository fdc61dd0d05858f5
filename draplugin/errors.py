"""The errors that cross packages."""

from draplugin.reasons import Reason


class Problem(Exception):
    """Something cannot be done. The message is shown with no traceback, and names the cause and any fix."""

    # Set by those that another of our programs has to recognise.
    reason: Reason | None = None


class Busy(Problem):
    """Something is in the way that may soon go by itself, so the caller may wait and try again."""


class DeviceHeld(Busy):
    """Another claim, or a container of one, still has the device."""

    reason = Reason.DEVICE_HELD


class DeviceDirty(Busy):
    """Memory of the device is in use outside any claim."""

    reason = Reason.DEVICE_DIRTY


class DriverFilesMissing(Problem):
    """A file of the NVIDIA driver is not under the driver root."""

    reason = Reason.DRIVER_FILES_MISSING


class NoAnswer(Exception):
    """Another process on the node did not answer."""


class NotActive(Exception):
    """This process is not the active driver, so the caller should send its prepare to the one that is."""
