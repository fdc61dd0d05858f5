"""The shim: a small process that keeps pods deletable. It unprepares claims itself, and never prepares one."""
