"""The small process that keeps pods deletable. It releases claims itself, and never prepares one."""
