"""The real scheduler judges `why`'s answers on hundreds of made-up pods. DRAPLUGIN_TEST_SEED chooses others."""

import os
import re
from collections import Counter
from itertools import count, islice
from random import Random

import pytest

from draplugin.driver.devices import Sharing
from tests.cluster.asking import ask
from tests.cluster.oracle.cases import ATTRIBUTES, GPU, MIG, Case, any_case, claim, exactly, on
from tests.cluster.oracle.fleet import Fleet, Machine
from tests.cluster.oracle.scheduler import Scheduler
from tests.cluster.workloads import PODS
from tests.waiting import eventually

SEED = int(os.environ.get("DRAPLUGIN_TEST_SEED", "1"))
CASES = 200
# Some pods may not run beside these.
APART = ("holder3", "holder4")
VOLUMES, VOLUME_CLAIMS = "/api/v1/persistentvolumes", "/api/v1/namespaces/default/persistentvolumeclaims"
FAULTS = {"gpu-unhealthy", "gpu-cordoned", "device-tainted"}


def machines(random, has_gates):
    def tainted(key):
        return {"taints": [{"key": key, "effect": "NoSchedule"}]}

    failed, cordoned = random.sample(range(4), 2)
    static = {0: ["3g.20gb", "2g.10gb", "1g.5gb", "1g.5gb"], 1: ["3g.20gb", "3g.20gb"], 2: ["7g.40gb"]}
    yield Machine("full", "a100-80", 8)
    yield Machine("failing", "h100", 4, failed=(failed,), cordoned=(cordoned,))
    yield Machine("free", "l4", 2)
    yield Machine("static", "a100-40", 3, static_mig=static, failed=(random.randint(1, 2),))
    yield Machine("cordoned", "b200", 4, node_spec={"unschedulable": True})
    yield Machine("reserved", "t4", 4, node_spec=tainted("reserved"))
    if has_gates:
        yield Machine("dynamic", "h200", 3, failed=(2,), sharing=Sharing(dynamic_mig=True))
        # With more GPUs, and so more slices, whether some pods are placed would be chance (kubernetes#140436).
        yield Machine("both", "h200", 1, sharing=Sharing(dynamic_mig=True, shares=2), node_spec=tainted("shared"))
        yield Machine("shares", "l4", 2, sharing=Sharing(shares=4), node_spec=tainted("shared"))
        yield Machine("memory", "l4", 2, sharing=Sharing(shares="memory"), node_spec=tainted("shared"))


def holders(random, has_gates):
    def mig(*profiles):
        return exactly(MIG, f"{ATTRIBUTES}.profile == '{random.choice(profiles)}'")

    wanted = [
        *(("full", exactly(count=gpus)) for gpus in (4, 2, 1, 1)),
        ("failing", exactly()),
        ("reserved", exactly(count=3)),
        *(("static", mig("1g.5gb", "2g.10gb", "3g.20gb")) for _ in range(3)),
    ]
    if has_gates:
        wanted += [("dynamic", mig("1g.18gb", "2g.35gb", "3g.71gb")) for _ in range(5)]
        wanted += [("both", exactly(capacity={"requests": {"shares": "2"}}))]
        wanted += [("shares", exactly(capacity={"requests": {"shares": part}})) for part in ("3", "2", "1")]
        wanted += [("memory", exactly(capacity={"requests": {"memory": size}})) for size in ("15Gi", "8Gi", "2Gi")]
    for number, (pool, request) in enumerate(wanted):
        spec = on(pool) | {"tolerations": [{"operator": "Exists"}]}
        yield Case(f"holder{number}", [claim(request)], spec, {"cpu": "4"})


@pytest.mark.parametrize(
    "has_gates",
    [
        pytest.param(False, marks=[pytest.mark.no_gates, pytest.mark.repeat]),
        pytest.param(True, marks=pytest.mark.gates(since=34)),
    ],
)
def test_no_answer_is_wrong(cluster, chart, workloads, tmp_path, has_gates):
    random, scheduler = Random(f"{SEED} {has_gates}"), Scheduler(workloads)
    for name, kind in ((GPU, "gpu"), (MIG, "mig")):
        selector = f"device.driver == '{GPU}' && {ATTRIBUTES}.type == '{kind}'"
        body = {"metadata": {"name": name}, "spec": {"selectors": [{"cel": {"expression": selector}}]}}
        cluster.request("POST", f"/apis/{cluster.resource_api}/deviceclasses", body)
    near_full = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "In", "values": ["full"]}]}]}
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = size | {
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/data"},
        "nodeAffinity": {"required": near_full},
    }
    cluster.request("POST", VOLUMES, {"metadata": {"name": "local"}, "spec": volume})
    wanted = size | {"resources": {"requests": {"storage": "1Gi"}}}
    cluster.request("POST", VOLUME_CLAIMS, {"metadata": {"name": "local"}, "spec": wanted})
    eventually(lambda: cluster.get(f"{VOLUME_CLAIMS}/local")["status"]["phase"] == "Bound", "the volume to be bound")
    with Fleet(cluster, tmp_path, list(machines(random, has_gates))).joined() as fleet:
        held = {}
        for case in holders(random, has_gates):
            labels = {"apart": "yes"} if case.name in APART else None
            if scheduler.verdict(scheduler.create(case, case.name, labels)):
                pod, found = cluster.get(f"{PODS}/{case.name}"), cluster.get(f"{workloads.claims_path}/{case.name}-0")
                held[case.name] = (case, pod, [found], labels)
            else:
                scheduler.remove(case, case.name)
        cases = (any_case(f"case{number}", random, cluster, fleet.machines) for number in count())
        pending = [case for case in islice(filter(scheduler.is_valid, cases), CASES) if not scheduler.places(case)]
        answers = answers_for(pending, cluster, scheduler)
        wrong = []

        def expect(is_placed, when, *codes, unless=()):
            for case in pending:
                said = answers[case.name]
                is_promised = said.keys() & set(codes) and not any(words in str(said) for words in unless)
                if is_promised and scheduler.places(case) != is_placed:
                    wrong.append((when, case, said))

        for case in (case for case in pending if "no-free-device" in answers[case.name]):
            detail = answers[case.name]["no-free-device"]
            if not (named := set(re.findall(r"default/(holder\d+)", detail))):
                wrong.append(("it names no holder", case, detail))
            elif re.search(r"\d more", detail):
                named = held.keys()
            for name in named:
                scheduler.remove(held[name][0], name)
            if not scheduler.places(case):
                wrong.append(("without the holders that it names", case, detail))
            for name in named:
                scheduler.restore(*held[name])
        for name, (case, *_) in held.items():
            scheduler.remove(case, name)
        expect(True, "without holders", "no-free-device")
        expect(False, "without holders", "no-matching-device", *FAULTS)
        fleet.publish(mended=True)
        whole = Case("whole", [claim(exactly(count=4))], on("failing"))
        eventually(lambda: scheduler.places(whole), "the scheduler to see the last of the slices")
        expect(True, "without holders or faults", *FAULTS, unless=("may match", 'persistentvolumeclaim "absent"'))
        expect(False, "without holders or faults", "no-matching-device")
    for path in (f"/apis/{cluster.resource_api}/deviceclasses", VOLUME_CLAIMS, VOLUMES):
        cluster.request("DELETE", path)

    in_doubt = [case for case in pending if has_known_fault(case, answers[case.name], cluster.minor, has_gates)]
    counts = Counter("in doubt" if case in in_doubt else next(iter(answers[case.name])) for case in pending)
    print(f"seed {SEED}: {len(pending)} of {CASES} pods were Pending: {dict(counts)}")
    assert not wrong, "\n\n".join(map(str, wrong))
    assert counts["unknown"] <= len(pending) / 20
    assert counts["in doubt"] <= len(pending) / 6
    assert min(counts[code] for code in ("no-free-device", "no-matching-device", "gpu-unhealthy", "not-dra")) > 0


def has_known_fault(case, answer, minor, has_gates):
    """Whether `why` cannot tell because of a fault of this scheduler, for a pod that the fault can touch."""
    named = re.search(r"a scheduler before 1\.(\d+) may", answer.get("unknown", ""))
    is_on_shares = case.spec.get("nodeSelector", {}).get("pool") == "both"
    is_touched = has_gates and (is_on_shares or any(devices.get("constraints") for devices in case.claims))
    return bool(named) and minor < int(named[1]) and is_touched and next(iter(answer)) == "unknown"


def answers_for(cases, cluster, scheduler):
    """For each pod, what `why` says of it by cause, while they are all Pending together."""
    for case in cases:
        scheduler.create(case, case.name)
    assert [case for case in cases if scheduler.verdict(case.name)] == []
    items = {item["name"]: item for item in ask(cluster, "why")[1]["items"]}
    for case in cases:
        scheduler.remove(case, case.name)
    return {case.name: {each["code"]: each["detail"] for each in items[case.name]["causes"]} for case in cases}
