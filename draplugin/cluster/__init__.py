"""The Kubernetes API, in whichever version of resource.k8s.io the server has."""
