"""kubectl's flags for choosing objects: -l and -A."""

from argparse import Namespace, _ActionsContainer
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from draplugin.cluster.api import ApiError
from draplugin.errors import Problem


def add_selector_argument(parser: _ActionsContainer, objects: str) -> None:
    """`objects` is what the labels are on, such as "nodes"."""
    text = f"only the {objects} with these labels, as for kubectl"
    parser.add_argument("-l", "--selector", type=str.strip, metavar="LABELS", help=text)


@contextmanager
def explaining_bad_selector(selector: str | None) -> Iterator[None]:
    """For requests that carry the selector. The API server parses it, so its rules are exactly kubectl's."""
    try:
        yield
    except ApiError as error:
        if not selector or error.status != HTTPStatus.BAD_REQUEST:
            raise
        raise Problem(
            f"-l {selector!r} is not a label selector ({error}): write it as a=b, a!=b, 'a in (b,c)', a or '!a'"
        ) from error


def add_all_namespaces_argument(parser: _ActionsContainer, text: str = "in every namespace, whatever -n says") -> None:
    parser.add_argument("-A", "--all-namespaces", action="store_true", help=text)


def chosen_namespace(arguments: Namespace) -> str | None:
    """None with -A, which wins over -n as it does for kubectl, and with neither."""
    return None if arguments.all_namespaces else arguments.namespace
