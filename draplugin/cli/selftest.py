"""Find out whether CUDA works here: claim each free GPU in a pod, run a small kernel on it, and check the result.

The pods run the driver's own image, with no privileges. GPUs that are held or cordoned are skipped, and those that are
unhealthy or missing fail. On fake GPUs it checks only devices and files. It removes all that it creates, also
on Ctrl-C.

It exits with 0 if a GPU passed and none failed, with 3 if one failed, with 4 if there was none to test, and with 1 if
it could not do its work.

  draplugin selftest
  draplugin selftest --node gpu-node-1
  draplugin selftest -l nvidia.com/gpu.product=NVIDIA-H200 -o json
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from draplugin.cli.common.diagnostics import (
    ALL_IS_WELL,
    DOES_NOT_KNOW,
    FOUND_TROUBLE,
    add_selector_argument,
    explaining_bad_selector,
    for_this_cluster,
    node_names,
    signals_as_ctrl_c,
)
from draplugin.cli.common.options import add_cluster_arguments, between, driver_name, option
from draplugin.cli.common.output import (
    add_output_argument,
    is_for_program,
    say,
    say_aside,
    say_body,
    say_fitted,
    wrapped,
)
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.gpu.exercises import WrongResult
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.doctor.model import has_gpu_label
from draplugin.ops.selftest.container import check_container
from draplugin.ops.selftest.manifests import TERMINATION_LOG, Manifests
from draplugin.ops.selftest.plan import Result, Row, Target, plan
from draplugin.ops.selftest.run import Selftest
from draplugin.ops.text import naturally
from draplugin.ops.view.snapshot import ClusterSnapshot, Lister, selector_query


def add_arguments(parser: ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--node", type=node_names, action="extend", help="may be repeated (default: every GPU node)")
    add_selector_argument(where, "nodes")
    where.add_argument("--here", action="store_true", help="test the GPUs of this container, with no cluster")
    parser.add_argument("--uuid", type=str.strip, help="with --here: the one GPU that the container should have")
    parser.add_argument("--thorough", action="store_true", help="also test memory, a matrix product and copy speed")
    option(parser, "--driver-name", driver_name, DEFAULT_DRIVER_NAME, "the DRA driver's name")
    parser.add_argument("--image", type=str.strip, help="draplugin's image (default: that of each node's driver)")
    parser.add_argument("--parallel", type=between(1, 1000), default=32, metavar="PODS", help="at once (default: 32)")
    add_cluster_arguments(parser, "where the pods run (default: the driver's namespace)")
    add_output_argument(parser)


def run(arguments: Namespace) -> int:
    if arguments.here:
        return _here(arguments.uuid, arguments.output, is_thorough=arguments.thorough)
    if arguments.uuid:
        raise Problem("--uuid goes only with --here: to test a node's GPUs, give --node")
    if not arguments.timeout:
        raise Problem("--timeout is 0, which gives no pod the time to start")
    api = Api(arguments.kubeconfig, arguments.context)
    with explaining_bad_selector(arguments.selector):
        snapshot = _snapshot(api, arguments.selector)
    planned = list(_plan(snapshot, arguments))
    rows = [each for each in planned if isinstance(each, Row)]
    if targets := [each for each in planned if isinstance(each, Target)]:
        rows += _test(api, targets, arguments)
    rows.sort(key=lambda row: (naturally(row.node), naturally(row.gpu or "")))
    counts = Counter(row.result for row in rows)
    if is_for_program(arguments.output):
        say_body(arguments.output, {"driver_name": arguments.driver_name, "gpus": list(map(asdict, rows))})
    else:
        cells = ((row.node, row.gpu, row.product, row.result, wrapped(row.detail)) for row in rows)
        headings = ("NODE", "GPU", "PRODUCT", "RESULT", "DETAIL")
        say_fitted(headings, cells, wide=arguments.output == "wide", optional=("PRODUCT",))
        say()
        say(", ".join(f"{counts[result]} {result}" for result in Result))
    return FOUND_TROUBLE if counts[Result.FAILED] else ALL_IS_WELL if counts[Result.PASSED] else DOES_NOT_KNOW


def _here(uuid: str | None, output: str, *, is_thorough: bool) -> int:
    try:
        status, detail = ALL_IS_WELL, check_container(uuid, is_thorough=is_thorough)
    except WrongResult as wrong:
        status, detail = FOUND_TROUBLE, f"{wrong}: cordon the GPU"
    except Problem as problem:
        status, detail = FOUND_TROUBLE, str(problem)
    if is_for_program(output):
        say_body(output, {"result": Result.FAILED if status else Result.PASSED, "detail": detail})
    else:
        say(detail)
    # The kubelet copies this into the pod's status.
    if (report := Path(TERMINATION_LOG)).exists():
        with suppress(OSError):
            report.write_text(detail)
    return status


def _snapshot(api: Api, labels: str | None) -> ClusterSnapshot:
    lister = Lister(api)
    snapshot = lister.snapshot(lister.core("nodes", None, selector_query(labels)))
    if lister.forbidden:
        raise Problem(f"you may not list the cluster's {', '.join(sorted(lister.forbidden))}: ask for that permission")
    return snapshot


def _plan(snapshot: ClusterSnapshot, arguments: Namespace) -> Iterator[Target | Row]:
    driver = arguments.driver_name
    snapshot.check_nodes(arguments.node or ())
    with_gpus = [
        name
        for name, node in snapshot.node.items()
        if has_gpu_label(node) or snapshot.component(driver, name, "driver").pod
    ]
    names = arguments.node or (list(snapshot.node) if arguments.selector else with_gpus)
    if not names:
        which = f"has the labels {arguments.selector}" if arguments.selector else f"has a draplugin for {driver}"
        raise Problem(f"no node {which}: see 'draplugin doctor'")
    for name in dict.fromkeys(names):
        # Unless it was asked for, a GPU node with no driver of ours may be another plugin's.
        is_expected = bool(arguments.node or (arguments.selector and name in with_gpus))
        yield from plan(snapshot, driver, name, is_expected=is_expected)


@signals_as_ctrl_c()
def _test(api: Api, targets: list[Target], arguments: Namespace) -> list[Row]:
    namespace = arguments.namespace or targets[0].driver_pod["metadata"]["namespace"]
    manifests = Manifests(
        driver_name=arguments.driver_name,
        seconds=arguments.timeout,
        image=arguments.image,
        is_thorough=arguments.thorough,
    )
    selftest = Selftest(api, namespace, manifests, arguments.parallel)
    rows: list[Row] = []
    try:
        say_aside(f"GPUs to test: {len(targets)}, with pods in namespace {namespace}.")
        for row in selftest.run(targets):
            rows.append(row)
            say_aside(f"[{len(rows)}/{len(targets)}] {row.node} {row.gpu}: {row.result}")
    finally:
        # A second Ctrl-C ends this too. The Jobs then remove themselves, a few minutes later.
        say_aside("Removing the pods and claims.")
        if not selftest.clean_up():
            command = for_this_cluster(selftest.cleanup_command, arguments)
            say_aside(f"Some have not gone yet. To remove them: {command}")
    return rows
