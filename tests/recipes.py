"""What docs/recipes.md tells a reader to use, so that tests apply exactly that."""

import re
from pathlib import Path

import yaml

_PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()


def manifest(kind):
    (found,) = (
        each for each in map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", _PAGE, re.DOTALL)) if each["kind"] == kind
    )
    return found


def selectors():
    return re.findall(r"^\|.*\| `(device\..*)` \|$", _PAGE, re.MULTILINE)


def exemptions():
    """Pairs of a cloud's GPU label, and the label=value that tells cluster-autoscaler of DRA."""
    return re.findall(r"^\|.*\| `(\S+)` \| Add `(\S+)` \|$", _PAGE, re.MULTILINE)


def queries():
    return re.findall(r"```promql\n(.*?)```", _PAGE, re.DOTALL)
