"""Whether a cluster can run draplugin. `gather` reads the cluster, and all the rest is pure."""
