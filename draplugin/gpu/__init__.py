"""The GPUs of this node and the files of their driver. Only the worker process touches NVML."""
