"""What `make kind` and `make kind-uninstall` do once kind has made a cluster and loaded the image."""

import re

import pytest
import yaml

from tests.harness import images, tools


@pytest.mark.repeat
def test_the_install_and_uninstall_stories(cluster, chart):
    if cluster.minor < 34:
        pytest.skip("the example is for resource.k8s.io/v1, which kind's node image has")
    *_, example = yaml.safe_load_all((tools.REPO / "examples/one-gpu.yaml").read_text())
    # There is no registry to pull the example's image from, so another Debian takes its name.
    name = f"docker.io/library/{example['spec']['containers'][0]['image']}"
    cluster.run("ctr", "-n", "k8s.io", "images", "tag", "--force", images.PLAIN, name)
    context = cluster.run("kubectl", "config", "current-context").strip()

    told = cluster.run("hack/install-story.sh", context, images.DRIVER)
    (gpu,) = re.findall(r"GPU 0: .* \[fake\]", told)
    assert len(chart.offered()) == 4

    status, told = cluster.attempt("hack/uninstall-story.sh", "some-other-cluster")
    assert status != 0
    assert "some-other-cluster" in told
    assert chart.pods("driver")

    told = cluster.run("hack/uninstall-story.sh", context)
    assert gpu in told.partition("$ helm uninstall")[2]
    assert cluster.items("/api/v1/pods") == chart.objects() == chart.slices() == chart.files() == []
