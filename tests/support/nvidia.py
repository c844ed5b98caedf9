"""GPUs for machines that have none: a fake driver library under the real pynvml."""

import shutil
import uuid
from pathlib import Path

import pytest

from tests.support.system import need, sh

HANG, CRASH = -1, -2


class FakeDriver:
    def __init__(self, directory, library):
        self.directory = directory
        (directory / "answers").mkdir(parents=True)
        for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
            shutil.copy(library, directory / name)

    def install(self, count=1, model="NVIDIA A10G", memory_mib=23028, capability="8.6", cuda=12040):
        """Returns the devices' UUIDs."""
        uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self.set(count=count, cuda_count=count, cuda=cuda, driver="550.54.15")
        for index, id in enumerate(uuids):
            self.set(index, uuid=id, model=model, memory=memory_mib * 2**20, capability=capability)
        return uuids

    def set(self, device=None, **answers):
        for name, value in answers.items():
            self._file(device, name).write_text(str(value))

    def fail(self, device=None, **codes):
        self.set(device, **{f"{name}.error": code for name, code in codes.items()})

    def _file(self, device, name):
        return self.directory / "answers" / (name if device is None else f"{device}.{name}")


def compile_driver(path, *flags):
    sh(need("gcc"), "-shared", "-fPIC", *flags, "-o", path, Path(__file__).with_name("nvidia.c"))
    return path


@pytest.fixture(scope="session")
def nvidia_library(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("nvidia") / "library.so")


@pytest.fixture
def nvidia(nvidia_library, tmp_path, monkeypatch):
    """The processes that the test starts from now on see these GPUs."""
    driver = FakeDriver(tmp_path / "nvidia", nvidia_library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.directory))
    return driver
