/* The least of NVML that makes a driver find two GPUs, for tests that need NVIDIA's real files and have no GPU.
 * The real pynvml loads it, and takes whatever it lacks for a call that an older driver does not have. */
#include <stdio.h>

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return !snprintf(text, size, "%s", VERSION); }
int nvmlSystemGetCudaDriverVersion(int *version) { return !(*version = 12040); }
int nvmlDeviceGetCount_v2(unsigned *count) { return !(*count = 2); }

/* A handle is the GPU's index, plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { return !(*gpu = index + 1); }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) { return !(*gpu = uuid[39] - '0'); }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) {
  return !snprintf(text, size, "GPU-00000000-0000-0000-0000-%012ld", gpu);
}
int nvmlDeviceGetName(long gpu, char *text, unsigned size) { return !snprintf(text, size, "NVIDIA L4"); }
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) {
  *minor = gpu - 1;
  return 0;
}
int nvmlDeviceGetComputeMode(long gpu, int *mode) { return *mode = 0; }
int nvmlDeviceSetComputeMode(long gpu, int mode) { return 0; }
int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
  *major = 8, *minor = 9;
  return 0;
}
