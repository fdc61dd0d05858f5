import pytest

from tests.fast.helpers import TestNode


@pytest.fixture
def node():
    with TestNode() as node:
        yield node
