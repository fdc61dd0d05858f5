"""Which image each pod gets, and what it pulls it with."""

import pytest

from tests.chart.rendering import pod

ONE, TWO = (f"sha256:{digit * 64}" for digit in "12")
PARTS = ("driver", "shim", "retirer")


@pytest.mark.parametrize(
    ("own", "shim"),
    [
        ("null", f"r.example/d@{ONE}"),
        ("{pullPolicy: Always, tag: '', digest: ''}", f"r.example/d@{ONE}"),
        ("{repository: r.example/d}", f"r.example/d@{ONE}"),
        ("{tag: old}", "r.example/d:old"),
        ("{tag: 20260101}", "r.example/d:20260101"),
        ("{repository: other/shim}", "other/shim:new"),
        (f"{{digest: '{TWO}'}}", f"r.example/d@{TWO}"),
        (f"{{repository: other/shim, tag: old, digest: '{TWO}'}}", f"other/shim@{TWO}"),
    ],
)
def test_a_digest_wins_but_the_drivers_never_over_what_the_shim_was_given(render, own, shim):
    objects = render(f"image: {{repository: r.example/d, tag: new, digest: '{ONE}'}}\nshim: {{image: {own}}}")
    main = f"r.example/d@{ONE}"
    assert [pod(objects, part)["containers"][0]["image"] for part in PARTS] == [main, shim, main]


def test_the_shim_alone_can_be_pinned_by_digest(render):
    objects = render(f"image: {{tag: new, digest: null}}\nshim: {{image: {{digest: '{TWO}'}}}}")
    images = [pod(objects, part)["containers"][0]["image"] for part in PARTS]
    assert images == ["draplugin:new", f"draplugin@{TWO}", "draplugin:new"]


def test_a_short_digest_is_refused_by_name(render):
    with pytest.raises(ValueError, match=r"(?s)specifications of the schema.*digest"):
        render("image: {digest: 'sha256:1234'}")


def test_every_pod_has_the_pull_secrets(render):
    objects = render("imagePullSecrets: [{name: registry}]")
    assert [pod(objects, part)["imagePullSecrets"] for part in PARTS] == [[{"name": "registry"}]] * 3
