/* Stands in for libnvidia-ml.so.1 and libcuda.so.1, beneath the real pynvml.
 *
 * Each answer is a file in the `answers` folder beside the library. A call fails with the code in
 * `NAME.error`, hangs if that is -1, and crashes if it is -2. Per device, NAME is `INDEX.NAME`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int look_up(long device, const char *name, const char *suffix, char *text, size_t size) {
    Dl_info self;
    char folder[2048], path[4096], index[32] = "";
    dladdr(look_up, &self);
    snprintf(folder, sizeof folder, "%s", self.dli_fname);
    if (device) snprintf(index, sizeof index, "%ld.", device - 1);
    snprintf(path, sizeof path, "%s/answers/%s%s%s", dirname(folder), index, name, suffix);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    text[fread(text, 1, size - 1, file)] = 0;
    fclose(file);
    return 1;
}

static int answer(long device, const char *name, char *text, size_t size) {
    char error[32];
    int code = look_up(device, name, ".error", error, sizeof error) ? atoi(error) : 0;
    while (code == -1) pause();
    if (code == -2) abort();
    if (!code && text) look_up(device, name, "", text, size);
    return code;
}

static int number(const char *name, int *value) {
    char text[32] = "0";
    int code = answer(0, name, text, sizeof text);
    *value = atoi(text);
    return code;
}

int nvmlInitWithFlags(unsigned flags) { return answer(0, "init", NULL, 0); }
int nvmlDeviceGetCount_v2(int *count) { return number("count", count); }
int nvmlSystemGetCudaDriverVersion(int *version) { return number("cuda", version); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return answer(0, "driver", text, size); }
int nvmlDeviceGetUUID(long device, char *text, unsigned size) { return answer(device, "uuid", text, size); }
int nvmlDeviceGetName(long device, char *text, unsigned size) { return answer(device, "model", text, size); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
    *device = index + 1;
    return answer(*device, "handle", NULL, 0);
}

int nvmlDeviceGetMemoryInfo(long device, unsigned long long *total_free_used) {
    char text[32] = "0";
    int code = answer(device, "memory", text, sizeof text);
    total_free_used[0] = total_free_used[1] = strtoull(text, NULL, 10);
    total_free_used[2] = 0;
    return code;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetCudaComputeCapability(long device, int *major, int *minor) {
    char text[32] = "0.0";
    int code = answer(device, "capability", text, sizeof text);
    sscanf(text, "%d.%d", major, minor);
    return code;
}
#endif

int cuInit(unsigned flags) { return answer(0, "cuinit", NULL, 0); }
int cuDeviceGetCount(int *count) { return number("cuda_count", count); }
