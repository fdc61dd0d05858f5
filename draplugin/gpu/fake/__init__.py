"""Made-up GPUs. They replace only NVML and the driver root; all the code above those is the real one."""
