"""The brake's decision. tests/cluster/test_fleet_healing.py has the retirer, the nodes and the command."""

from dataclasses import replace

import msgspec
import pytest

from draplugin.cluster.brake import BrakeName, BrakeState, NodeLease, Request
from draplugin.retirer.brake import Limit, decide

NOW, LIMIT = 1_800_000_000, Limit(10, 600)


def asks(node, count, gpus=8, granted=()):
    return NodeLease(node, Request(gpus, tuple(f"GPU-{number}" for number in range(count))), frozenset(granted))


def counts(state, leases, nodes, limit=LIMIT, now=NOW):
    state, granted = decide(state, leases, lambda: nodes, limit, now)
    return state, sum(map(len, granted.values()))


@pytest.mark.parametrize(("nodes", "gpus", "handled"), [(1, 1, 1), (2, 8, 1), (10, 8, 8), (30, 1, 3), (5000, 8, 4000)])
def test_a_storm_costs_a_tenth_of_the_fleet_or_else_one_gpu(nodes, gpus, handled):
    state, granted = counts(BrakeState(), [asks(f"n{n}", gpus, gpus) for n in range(nodes)], nodes)
    assert (granted, bool(state.engaged)) == (handled, nodes * gpus > 1)


def test_failures_that_are_far_apart_or_of_one_gpu_do_not_add_up():
    state, _ = counts(BrakeState(), [asks("a", 1)], 1)
    assert counts(state, [asks("a", 1)], 1, now=NOW + 5) == (state, 1)
    later, granted = counts(state, [asks("b", 1)], 1, now=NOW + 601)
    assert (later.engaged, granted) == ("", 1)


def test_it_stays_engaged_however_long_and_takes_back_nothing():
    state, _ = counts(BrakeState(), [asks("a", 8)], 1)
    later, granted = counts(state, [asks("a", 8, granted=["GPU-0"]), asks("b", 1)], 100, now=NOW + 10**6)
    assert (later.engaged, granted) == (state.engaged, 1)
    assert counts(state, [asks("a", 8)], 1, Limit(100, 600))[1] == 8


@pytest.mark.parametrize("gpus", [10**9, 0, -8])
def test_a_node_that_lies_about_its_gpus_wins_nothing_for_the_others(gpus):
    _, granted = decide(BrakeState(), [asks("liar", 1, gpus), asks("b", 8), asks("c", 8)], lambda: 10, LIMIT, NOW)
    assert len(granted["b"]) + len(granted["c"]) < 8


def test_old_failures_that_ask_again_after_an_upgrade_are_not_counted():
    again = [NodeLease(node, replace(asks(node, 1).request, granted_before=("GPU-0",)), frozenset()) for node in "ab"]
    assert counts(BrakeState(), again, 2) == (BrakeState(), 2)
    assert counts(BrakeState("why"), [*again, asks("c", 1)], 2) == (BrakeState("why"), 2)


@pytest.mark.parametrize("percent", [99, 100])
def test_the_state_of_the_largest_storm_fits_in_a_config_map(percent):
    state, granted = counts(BrakeState(), [asks(f"{n:0200}", 8) for n in range(5000)], 5000, Limit(percent, 600))
    assert len(msgspec.json.encode(state)) < 1_000_000
    assert (granted == 40_000, bool(state.engaged)) == (percent == 100, percent < 100)


def test_what_cannot_be_read_lets_nothing_through():
    assert BrakeState.of({"data": {"state": "{"}}).engaged
    lease = {
        "metadata": {"name": "b-n", "annotations": {"draplugin/request": '{"failed": 7}', "draplugin/granted": "7"}}
    }
    assert NodeLease.of(BrakeName("ns", "b"), lease) == NodeLease("n", Request(), frozenset())
