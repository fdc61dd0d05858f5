"""The causes for which we have only the scheduler's own words."""

from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.scheduler.verdict import Verdict


def before_devices(verdict: Verdict) -> list[Cause]:
    """Empty unless the scheduler has turned the pod away from every node before it came to devices."""
    detail = f"Something other than its claims keeps it from every node. The scheduler says: {verdict.text}"
    return [] if verdict.is_about_dra else [Cause(Code.NOT_DRA, detail)]


def only_the_verdict(verdict: Verdict, doubt: str) -> Cause:
    unknown = Cause(Code.UNKNOWN, f"The cause is not known: {doubt}. The scheduler says: {verdict.text}")
    return [*before_devices(verdict), unknown][0]
