"""The child process that calls NVML. No other package may import `pynvml`."""
