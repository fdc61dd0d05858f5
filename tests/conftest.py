def pytest_addoption(parser):
    parser.addoption("--k8s", default="1.34.3", help="the Kubernetes version of the tests on a real cluster")
