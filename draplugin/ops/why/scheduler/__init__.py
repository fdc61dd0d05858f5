"""kube-scheduler's rules, as far as they decide whether a pod with claims fits a node. All of it is pure."""
