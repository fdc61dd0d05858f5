"""`draplugin selftest`: claims each free GPU in a pod, and runs a kernel on it."""
