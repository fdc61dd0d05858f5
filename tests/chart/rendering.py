"""Runs Helm on the chart, with no cluster, and picks its output apart."""

import subprocess

import yaml

from tests.harness import tools

CHART = tools.REPO / "charts/draplugin"


def run_helm(*arguments, values="", major=4, chart=CHART, kube_version="1.34.3"):
    command = [tools.helm(major), *arguments, chart, "--values=-", f"--kube-version={kube_version}"]
    done = subprocess.run(command, input=values, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stdout + done.stderr)
    return done.stdout


def rendered(values="", *flags, release="draplugin", **options):
    manifest = run_helm("template", "--namespace=gpus", *flags, release, values=values, **options)
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(manifest) if item}


def pod(objects, part="driver"):
    kind = "Deployment" if part == "retirer" else "DaemonSet"
    return objects[f"{kind}/draplugin-{part}"]["spec"]["template"]["spec"]


def environment(objects):
    return {variable["name"]: variable.get("value") for variable in pod(objects)["containers"][0]["env"]}


def kept(objects):
    return {
        name for name, item in objects.items() if "helm.sh/resource-policy" in item["metadata"].get("annotations", {})
    }
