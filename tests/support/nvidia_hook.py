"""Stands in for NVIDIA's hook, which Docker runs for --gpus: it makes a file for each device."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    bundle = Path(json.load(sys.stdin)["bundle"])
    container = json.loads((bundle / "config.json").read_text())
    env = dict(entry.split("=", 1) for entry in container["process"]["env"])
    devices = bundle / container["root"]["path"] / "gpus"
    devices.mkdir()
    for uuid in env["NVIDIA_VISIBLE_DEVICES"].split(","):
        (devices / uuid).touch()
