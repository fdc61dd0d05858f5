"""Errors that are meant for people rather than for a traceback."""


class Problem(Exception):
    """Something cannot be done. The message names the cause and, where there is one, the fix."""


class Busy(Problem):
    """Something is in the way that may soon go by itself."""
