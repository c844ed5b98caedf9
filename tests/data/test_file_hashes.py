"""Which hashes of files the daemon and the client remember."""

import hashlib
import json
import mmap
import time
from unittest.mock import Mock

import pytest

from dispatcher.config import load_config
from dispatcher.data import files
from dispatcher.local import hashing
from dispatcher.model.urls import parse_url
from tests.support.system import need, sh


@pytest.fixture
def root(request, tmp_path):
    """A folder, on the kind of file system that an indirect parameter may name."""
    kind = getattr(request, "param", None)
    for name in "root", "lower", "upper", "work":
        (tmp_path / name).mkdir()
    root = tmp_path / "root"
    if kind == "overlay" and sh("stat", "-f", "-c%T", tmp_path).strip() in ("tmpfs", "overlayfs"):
        pytest.skip("the upper layer must be on a disk")
    if kind:
        need("mount", root=True)
        layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
        sh("mount", "-t", kind, "-o", layers if kind == "overlay" else "size=4m", kind, root)
        request.addfinalizer(lambda: sh("umount", "--lazy", root))
    return root


@pytest.fixture
def backend(tmp_path, root):
    files._latest_hash.cache_clear()
    config = {"pools": {"here": {"driver": "local"}}, "storage": {"file_roots": [str(root)]}}
    (path := tmp_path / "config.yaml").write_text(json.dumps({"cluster": "lab", **config}))
    return files.Files(load_config(path).permissions("admin"))


def test_publishing_a_file_leaves_no_hash_in_memory(root, backend):
    place, digest = parse_url(str(root / "out")), hashlib.sha256(b"result").hexdigest()

    handle = backend.stage(place, digest)
    backend.write(place, handle, 6, 1, b"result")
    backend.publish(place, handle, 6, digest)

    assert (root / "out").read_bytes() == b"result"
    assert files._latest_hash.cache_info().currsize == 0


def test_each_version_of_a_file_is_read_once_and_only_the_last_is_remembered(
    root, backend, monkeypatch
):
    monkeypatch.setattr(files, "_sha256", reading := Mock(wraps=files._sha256))
    for content in b"1", b"22", b"333":
        (root / "in").write_bytes(content)
        for _ in range(2):
            found = backend.find(parse_url(str(root / "in")), hashed=True)
            assert found.sha256 == hashlib.sha256(content).hexdigest()

    assert reading.call_count == 3
    assert files._latest_hash.cache_info().currsize == 1


@pytest.fixture
def mapped(root):
    """The file `in` as a memory map, whose page is already dirty."""
    (root / "in").write_bytes(b"0000")
    with (root / "in").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"1111"
        time.sleep(0.05)  # Files' times go by a clock that ticks every few milliseconds.
        yield mapping


on_each_file_system = pytest.mark.parametrize("root", [None, "tmpfs", "overlay"], indirect=True)


@on_each_file_system
def test_the_daemon_sees_a_write_through_a_memory_map(root, backend, mapped):
    place = parse_url(str(root / "in"))
    listed = backend.find(place, hashed=False)
    backend.find(place, hashed=True)
    mapped[:] = b"2222"
    after = backend.find(place, hashed=False)
    assert (after.sha256 or after.tag) != (listed.sha256 or listed.tag)
    assert backend.find(place, hashed=True).sha256 == hashlib.sha256(b"2222").hexdigest()


@on_each_file_system
def test_the_client_sees_a_write_through_a_memory_map(root, mapped, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "_SETTLING_TIME", 0)
    monkeypatch.setattr(hashing, "_WORTH_SAVING", 0)
    hashes = hashing.Hashes(root)
    hashes.read("in", lambda _: None)
    assert hashes.save()
    mapped[:] = b"2222"
    assert hashing.Hashes(root).known("in", (root / "in").stat()) is None
