/* Stands in for libnvidia-ml.so.1 and libcuda.so.1, beneath the real pynvml.
 *
 * Each answer is a file in the `answers` folder beside the library. A call fails with the code in
 * `NAME.error`, hangs if that is -1, and crashes if it is -2. Per device, NAME is `INDEX.NAME`;
 * slice S of GPU G has the index 100 * (G + 1) + S. A handle is the index plus one.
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

static unsigned long long bytes(long device, const char *name) {
    char text[32] = "0";
    look_up(device, name, "", text, sizeof text);
    return strtoull(text, NULL, 10);
}

/* Version 1 counts what the driver reserves for itself as used. */
int nvmlDeviceGetMemoryInfo(long device, unsigned long long *total_free_used) {
    total_free_used[0] = bytes(device, "memory");
    total_free_used[2] = bytes(device, "used") + bytes(device, "reserved");
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return answer(device, "memory", NULL, 0);
}

static int figure(long device, const char *name, unsigned *value) {
    char text[32] = "0";
    int code = answer(device, name, text, sizeof text);
    *value = atoi(text);
    return code;
}

const char *nvmlErrorString(int code) { return "Some Error"; }
int nvmlDeviceGetMinorNumber(long device, unsigned *minor) { return figure(device, "minor", minor); }
int nvmlDeviceGetUtilizationRates(long device, unsigned *rates) { return figure(device, "utilisation", rates); }

int nvmlDeviceGetTotalEccErrors(long device, int kind, int counter, unsigned long long *count) {
    char text[32] = "0";
    int code = answer(device, kind != 1 ? "corrected" : counter ? "lifetime_ecc" : "ecc", text, sizeof text);
    *count = strtoull(text, NULL, 10);
    return code;
}

int nvmlDeviceGetEncoderUtilization(long device, unsigned *rate, unsigned *period) { return figure(device, "encoder", rate); }
int nvmlDeviceGetDecoderUtilization(long device, unsigned *rate, unsigned *period) { return figure(device, "decoder", rate); }

/* `samples_KIND` has a line for each sample in that buffer, with its timestamp and its value.
 * A timestamp of 0 stands for a new one at each call, 0.2 s after the last, as an H100 takes them. */
struct sample { unsigned long long time, value; };

int nvmlDeviceGetSamples(long device, int kind, unsigned long long after, int *type, unsigned *count, struct sample *list) {
    char name[32], text[4096] = "", *next = text;
    snprintf(name, sizeof name, "samples_%d", kind);
    int code = answer(device, name, text, sizeof text), length;
    unsigned found = 0;
    struct sample one;
    for (; list && found < *count && sscanf(next, "%llu %llu%n", &one.time, &one.value, &length) == 2; next += length) {
        static unsigned long long now;
        one.time = one.time ? one.time : (now += 200000);
        if (one.time > after) list[found++] = one;
    }
    *type = 1, *count = list ? found : 120;
    return code ? code : *count ? 0 : 6;
}

/* `working` has a line for each process with a sample: its pid, and its use of the cores and the memory. */
struct process_sample { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; };

int nvmlDeviceGetProcessUtilization(long device, struct process_sample *list, unsigned *count, unsigned long long after) {
    char text[4096] = "", *next = text;
    int code = answer(device, "working", text, sizeof text), length;
    unsigned found = 0;
    struct process_sample one = {.time = after + 1};
    for (; list && found < *count && sscanf(next, "%u %u %u%n", &one.pid, &one.sm, &one.memory, &length) == 3; next += length)
        list[found++] = one;
    *count = list ? found : 100;
    return code ? code : !list ? 7 : found ? 0 : 6;
}

/* `xids` has a line for each event so far, with a device's index and the Xid. */
static char events[65536], registered[1024];
static size_t taken;

int nvmlEventSetCreate(long *set) {
    *set = 1;
    look_up(0, "xids", "", events, sizeof events);
    taken = strlen(events);
    return answer(0, "event_set", NULL, 0);
}

int nvmlDeviceRegisterEvents(long device, unsigned long long kinds, long set) {
    int code = answer(device, "register", NULL, 0);
    registered[device] = !code && kinds & 8;
    return code;
}

int nvmlEventSetWait_v2(long set, long *event, unsigned wait) {
    int code = answer(0, "xids", events, sizeof events), length;
    long index;
    while (!code && sscanf(events + taken, "%ld %ld%n", &index, &event[2], &length) == 2) {
        taken += length;
        event[0] = index + 1, event[1] = 8;
        if (registered[index + 1]) return 0;
    }
    return code ? code : 10;
}

#ifndef OLD_DRIVER
struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory) {
    memory->total = bytes(device, "memory");
    memory->reserved = bytes(device, "reserved");
    memory->used = bytes(device, "used");
    memory->free = memory->total - memory->reserved - memory->used;
    return answer(device, "memory_v2", NULL, 0) ?: answer(device, "memory", NULL, 0);
}

int nvmlDeviceGetGpuInstanceId(long device, unsigned *id) { return figure(device, "instance", id); }
int nvmlDeviceGetComputeInstanceId(long device, unsigned *id) { return figure(device, "compute", id); }
int nvmlDeviceGetMigMode(long device, unsigned *now, unsigned *next) { return figure(device, "mig", now); }

int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *count) {
    *count = 7;
    return answer(device, "most_slices", NULL, 0);
}

int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned index, long *slice) {
    char text[128];
    *slice = 100 * device + index + 1;
    return look_up(*slice, "uuid", "", text, sizeof text) ? answer(*slice, "handle", NULL, 0) : 6;
}

int nvmlDeviceGetRemappedRows(long device, unsigned *fixed, unsigned *unfixed, unsigned *pending, unsigned *failed) {
    return figure(device, "remap_failed", failed);
}

/* As nvml.h has it: each field has its own status, and the call itself succeeds. The only field here is
 * 230, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION. A field that fails is left with a value that means a reset. */
struct field { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; };

int nvmlDeviceGetFieldValues(long device, int count, struct field *fields) {
    for (struct field *field = fields; field < fields + count; field++) {
        unsigned value = 0;
        field->status = field->id == 230 ? figure(device, "recovery", &value) : 3;
        field->type = 1, field->value = field->status ? 1 : value;
    }
    return answer(device, "fields", NULL, 0);
}

/* `processes` has a line for each, with its pid and its memory. */
struct process { unsigned pid; unsigned long long memory; unsigned instance, compute; };

static int list_processes(long device, unsigned *count, char *list, size_t stride) {
    char text[4096] = "", *next = text;
    int code = answer(device, "processes", text, sizeof text), length;
    unsigned found = 0, room = *count;
    struct process one = {0};
    for (; sscanf(next, "%u %llu%n", &one.pid, &one.memory, &length) == 2; next += length, found++)
        if (found < room) memcpy(list + found * stride, &one, sizeof one);
    *count = found;
    return code ? code : found > room ? 7 : 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(long device, unsigned *count, char *list) {
    return list_processes(device, count, list, sizeof(struct process));
}

/* The first drivers of the 535 series have one more field here. */
int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, char *list) {
    char version[32] = "";
    look_up(0, "driver", "", version, sizeof version);
    return list_processes(device, count, list, sizeof(struct process) + (strcmp(version, "535.54.03") ? 0 : 8));
}

int nvmlDeviceGetCudaComputeCapability(long device, int *major, int *minor) {
    char text[32] = "0.0";
    int code = answer(device, "capability", text, sizeof text);
    sscanf(text, "%d.%d", major, minor);
    return code;
}
#endif

int cuInit(unsigned flags) { return answer(0, "cuinit", NULL, 0); }

int cuDeviceGetCount(int *count) {
    int code = number("cuda_count", count);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && strstr(visible, "MIG-")) *count = 1;
    return code;
}

/* The device's memory is the process's own. As in CUDA, it takes a current context. */
static void *current;
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &current; return answer(0, "context", NULL, 0); }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = malloc(size); return current ? 0 : 201; }
int cuMemsetD8_v2(void *memory, unsigned char value, size_t size) { memset(memory, value, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
