"""Whether a cluster can run draplugin. `collect_facts` reads the cluster, and all the rest is pure."""
