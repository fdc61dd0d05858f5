"""A replacement for `pynvml` that works on the fake GPUs of draplugin.gpu.fake."""
