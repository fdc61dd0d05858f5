"""The errors that cross packages. A `Problem` is meant for people rather than for a traceback."""


class Problem(Exception):
    """Something cannot be done. The message names the cause and, where there is one, the fix."""


class Busy(Problem):
    """Something is in the way that may soon go by itself."""


class NoAnswer(Exception):
    """Another process on the node did not answer."""


class NotActive(Exception):
    """This driver is not the one that prepares; the caller should ask whichever is."""
