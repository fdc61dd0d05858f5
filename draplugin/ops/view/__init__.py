"""A read-only view of a cluster, for `status`, `why`, `doctor` and `selftest`."""
