/* A stand-in for NVML with three GPUs. GPU n is 10 * (n + 1) percent busy, and uses n + 1 GiB of 80.
   The last is like a MIG device, and gives no utilization. */
#include <stdio.h>

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
static unsigned gpus[] = {0, 1, 2};
static int is_initialized;

int nvmlInit_v2(void) { return !(is_initialized = 1); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return !is_initialized; }
int nvmlDeviceGetIndex(unsigned *gpu, unsigned *index) { *index = *gpu; return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **gpu) {
    if (index > 2) return INVALID_ARGUMENT;
    *gpu = &gpus[index];
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, unsigned **gpu) {
    unsigned index;
    return sscanf(uuid, "GPU-%u", &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, gpu) : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(unsigned *gpu, struct { unsigned gpu, memory; } *rates) {
    if (*gpu == 2) return NOT_SUPPORTED;
    rates->gpu = 10 * (*gpu + 1);
    rates->memory = 99;
    return 0;
}

int nvmlDeviceGetMemoryInfo(unsigned *gpu, struct { unsigned long long total, free, used; } *memory) {
    memory->total = 80ULL << 30;
    memory->used = (*gpu + 1ULL) << 30;
    memory->free = memory->total - memory->used;
    return 0;
}
