"""Records what a real NVIDIA driver answers while PyTorch uses its first GPU in several ways.

Run it on an otherwise idle GPU, with `pynvml` and PyTorch installed. It prints one JSON line for
the machine, and one for each scan. A call that fails is recorded as `{"error": CODE}`.
"""

import ctypes
import json
import subprocess
import sys
import time

import pynvml as nvml

INTERVAL, SCANS = 2, 4
PHASES = "", "compute", "hold", "burst", "copy", "compute hold", "compute burst", "hold hold"
"""What each process does. To hold is to keep memory and do nothing."""
PROGRAM = """
import select, sys, time, torch
matrix = torch.randn(4096, 4096, device="cuda")
host = torch.empty(4096, 4096, pin_memory=True)
steps = {
    "hold": lambda: time.sleep(0.05),
    "compute": lambda: (matrix @ matrix).sum().item(),
    "burst": lambda: ([steps["compute"]() for _ in range(10)], time.sleep(1.3)),
    "copy": lambda: matrix.copy_(host),
}
steps["compute"]()
print(flush=True)
for line in sys.stdin:
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        steps[line.strip()]()
"""


def ask(query):
    try:
        return query()
    except nvml.NVMLError as error:
        return {"error": error.value}


def field(gpu, id):
    (found,) = nvml.nvmlDeviceGetFieldValues(gpu, [id])
    return {"error": found.nvmlReturn} if found.nvmlReturn else found.value.uiVal


def samples(gpu, kind):
    found = nvml.nvmlDeviceGetSamples(gpu, kind, 0)[1]
    return [[each.timeStamp, each.sampleValue.uiVal] for each in found]


def machine(gpu):
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    started = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    queries = {
        "driver": nvml.nvmlSystemGetDriverVersion,
        "cuda": nvml.nvmlSystemGetCudaDriverVersion,
        "count": nvml.nvmlDeviceGetCount,
        "cuda_count": lambda: {"error": started} if started else count.value,
        "uuid": lambda: nvml.nvmlDeviceGetUUID(gpu),
        "model": lambda: nvml.nvmlDeviceGetName(gpu),
        "memory": lambda: nvml.nvmlDeviceGetMemoryInfo(gpu).total,
        "capability": lambda: "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(gpu)),
        "reserved": lambda: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).reserved,
        "minor": lambda: nvml.nvmlDeviceGetMinorNumber(gpu),
        "mig": lambda: nvml.nvmlDeviceGetMigMode(gpu)[0],
        "ecc": lambda: nvml.nvmlDeviceGetTotalEccErrors(gpu, 1, 0),
        "lifetime_ecc": lambda: nvml.nvmlDeviceGetTotalEccErrors(gpu, 1, 1),
        "corrected": lambda: nvml.nvmlDeviceGetTotalEccErrors(gpu, 0, 0),
        "remap_failed": lambda: nvml.nvmlDeviceGetRemappedRows(gpu)[3],
        "recovery": lambda: field(gpu, 230),
        "register": lambda: nvml.nvmlDeviceRegisterEvents(gpu, 8, nvml.nvmlEventSetCreate()) or 0,
    }
    return {name: ask(query) for name, query in queries.items()}


def scan(gpu, after):
    queries = {
        "used": lambda: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).used,
        "utilisation": lambda: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "encoder": lambda: nvml.nvmlDeviceGetEncoderUtilization(gpu)[0],
        "decoder": lambda: nvml.nvmlDeviceGetDecoderUtilization(gpu)[0],
        "jpeg": lambda: nvml.nvmlDeviceGetJpgUtilization(gpu)[0],
        "optical_flow": lambda: nvml.nvmlDeviceGetOfaUtilization(gpu)[0],
        "processes": lambda: [
            [each.pid, each.usedGpuMemory]
            for each in nvml.nvmlDeviceGetComputeRunningProcesses_v2(gpu)
        ],
        "working": lambda: [
            [each.pid, each.timeStamp, each.smUtil, each.memUtil, each.encUtil, each.decUtil]
            for each in nvml.nvmlDeviceGetProcessUtilization(gpu, after)
        ],
        **{f"samples_{kind}": lambda kind=kind: samples(gpu, kind) for kind in (1, 2, 3, 4)},
    }
    return {name: ask(query) for name, query in queries.items()}


def main():
    nvml.nvmlInit()
    gpu, programs = nvml.nvmlDeviceGetHandleByIndex(0), []
    print(json.dumps(machine(gpu)))
    for steps in PHASES:
        while len(programs) < len(steps.split()):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            programs.append(subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes))
            programs[-1].stdout.readline()
        for program, step in zip(programs, steps.split(), strict=True):
            program.stdin.write(f"{step}\n".encode())
            program.stdout.readline()
        for _ in range(SCANS):
            after = time.time_ns() // 1000
            time.sleep(INTERVAL)
            doing = {"doing": steps, "pids": [each.pid for each in programs]}
            print(json.dumps(doing | scan(gpu, after), separators=(",", ":")), flush=True)
    for program in programs:
        program.communicate()


if __name__ == "__main__":
    main()
