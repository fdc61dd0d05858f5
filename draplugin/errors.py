"""The one kind of error that is meant for people rather than for a traceback."""


class Problem(Exception):
    """Something cannot be done. The message names the cause and, where there is one, the fix."""
