"""Telling the cluster and the node about the GPUs: ResourceSlices, Events, conditions and report.json."""
