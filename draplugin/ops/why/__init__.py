"""Why a pod waits. `ask` reads the cluster, and all the rest is pure."""
