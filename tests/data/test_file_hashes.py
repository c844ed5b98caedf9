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
from tests.support.file_systems import on_each_file_system


@pytest.fixture
def backend(tmp_path, mounted):
    files._latest_hash.cache_clear()
    config = {"pools": {"here": {"driver": "local"}}, "storage": {"file_roots": [str(mounted)]}}
    (path := tmp_path / "config.yaml").write_text(json.dumps({"cluster": "lab", **config}))
    return files.Files(load_config(path).permissions("admin"))


def test_publishing_a_file_leaves_no_hash_in_memory(mounted, backend):
    place, digest = parse_url(str(mounted / "out")), hashlib.sha256(b"result").hexdigest()

    handle = backend.stage(place, digest)
    backend.write(place, handle, 6, 1, b"result")
    backend.publish(place, handle, 6, digest)

    assert (mounted / "out").read_bytes() == b"result"
    assert files._latest_hash.cache_info().currsize == 0


@pytest.mark.parametrize("mounted", ["disk", "overlay on disk"], indirect=True)
def test_each_version_of_a_file_is_read_once_and_only_the_last_is_remembered(
    mounted, backend, monkeypatch
):
    monkeypatch.setattr(files, "_sha256", reading := Mock(wraps=files._sha256))
    for content in b"1", b"22", b"333":
        (mounted / "in").write_bytes(content)
        for _ in range(2):
            found = backend.find(parse_url(str(mounted / "in")), hashed=True)
            assert found.sha256 == hashlib.sha256(content).hexdigest()

    assert reading.call_count == 3
    assert files._latest_hash.cache_info().currsize == 1


@pytest.fixture
def mapped(mounted):
    """The file `in` as a memory map, whose page is already dirty."""
    (mounted / "in").write_bytes(b"0000")
    with (mounted / "in").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"1111"
        time.sleep(0.05)  # Files' times go by a clock that ticks every few milliseconds.
        yield mapping


@on_each_file_system
def test_the_daemon_sees_a_write_through_a_memory_map(mounted, backend, mapped):
    place = parse_url(str(mounted / "in"))
    listed = backend.find(place, hashed=False)
    backend.find(place, hashed=True)
    mapped[:] = b"2222"
    after = backend.find(place, hashed=False)
    assert (after.sha256 or after.tag) != (listed.sha256 or listed.tag)
    assert backend.find(place, hashed=True).sha256 == hashlib.sha256(b"2222").hexdigest()


@on_each_file_system
def test_the_client_sees_a_write_through_a_memory_map(mounted, mapped, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "_SETTLING_TIME", 0)
    monkeypatch.setattr(hashing, "_WORTH_SAVING", 0)
    hashes = hashing.Hashes(mounted)
    hashes.read("in", lambda _: None)
    assert hashes.save()
    mapped[:] = b"2222"
    assert hashing.Hashes(mounted).known("in", (mounted / "in").stat()) is None
