"""`draplugin why`. collect.py reads the cluster, and explain.py picks the rules for the pod's state, which are pure."""
