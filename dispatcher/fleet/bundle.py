"""Packs the agent and `pynvml` into one file that any Python 3.9 can run."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from functools import cache
from importlib import resources, util
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Bundle:
    name: str
    """Holds a digest of the content, so a worker that has this name has this agent."""
    content: bytes


@cache
def agent_bundle() -> Bundle:
    nvml = util.find_spec("pynvml")
    assert nvml and nvml.origin
    files = {
        "__main__.py": b"from dispatcher_agent.__main__ import main\n\nmain()\n",
        "pynvml.py": Path(nvml.origin).read_bytes(),
    }
    for file in resources.files("dispatcher.agent").iterdir():
        if file.name.endswith(".py"):
            files[f"dispatcher_agent/{file.name}"] = file.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            # A ZipInfo has a fixed date, which keeps the digest the same from run to run.
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    content = buffer.getvalue()
    return Bundle(f"agent-{hashlib.sha256(content).hexdigest()[:16]}.pyz", content)
