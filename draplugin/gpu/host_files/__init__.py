"""Finds what a container needs from the host: NVIDIA's libraries, programs, device nodes and CDI hook."""
