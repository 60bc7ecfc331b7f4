"""The contract that every kind of storage implements."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from build_farm import StoreError, UsageError
from build_farm.store.backends.bundle import write_bundle
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.registry import open_storage
from tests.support import servers

LARGE = bytes(range(256)) * 200  # More than what opening a remote file reads.


def s3(request, server, monkeypatch):
    endpoint = request.getfixturevalue(f"{server}_server")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    return open_storage(f"s3://{servers.new_bucket(endpoint)}/a prefix/é")


@pytest.fixture(params=["directory", "moto", "minio"])
def storage(request, tmp_path, monkeypatch):
    return (
        Directory(str(tmp_path / "store")) if request.param == "directory" else s3(request, request.param, monkeypatch)
    )


@pytest.fixture(params=["directory", "moto", "minio", "http", "bundle"])
def readable(request, tmp_path, monkeypatch):
    is_s3 = request.param in ("moto", "minio")
    written = s3(request, request.param, monkeypatch) if is_s3 else Directory(str(tmp_path / "store"))
    for name, data in {"small": b"0123456789", "a/large": LARGE, "empty": b""}.items():
        written.write(name, data)
    if request.param == "http":
        with servers.static_files(tmp_path) as url:
            yield open_storage(f"{url}/store/")
    elif request.param == "bundle":
        write_bundle(written.address, str(tmp_path / "bundle"))
        yield open_storage(tmp_path / "bundle")
    else:
        yield written


def test_files_are_read_whole_and_in_parts_and_what_is_absent_is_none(readable):
    assert (readable.read("a/b"), readable.open("a/b")) == (None, None)
    assert (readable.read("a/large"), readable.read("empty"), readable.open("empty").size) == (LARGE, b"", 0)
    small, large = readable.open("small"), readable.open("a/large")
    assert (small.size, small.read(2, 3), small.read(8, 2**40), small.read(11, 4)) == (10, b"234", b"89", b"")
    for offset, size in ((0, 12), (100, 2**40), (30_000, 10_000), (51_000, 200), (7, 0)):
        assert (large.size, large.read(offset, size)) == (len(LARGE), LARGE[offset : offset + size])
    assert open_storage(readable.address).read("small") == b"0123456789"


def test_a_storage_refuses_what_it_does_not_declare(readable):
    with nullcontext() if readable.listable else pytest.raises(StoreError, match="cannot be listed"):
        assert list(readable.scan("a")) == ["large"]
    for change, *arguments in ((readable.write, b""), (readable.update, lambda _: b""), (readable.delete,)):
        with nullcontext() if readable.writable else pytest.raises(UsageError, match="read-only"):
            change("small", *arguments)
    assert readable.read("small") == (None if readable.writable else b"0123456789")


def test_files_are_written_listed_replaced_and_deleted(storage):
    storage.delete("a/b")
    assert storage.scan("a") == {}
    for name in ("a/z", "a/b/c", "ab/c", "a/z"):
        storage.write(name, name.encode())
    result = storage.scan("a")
    assert [(name, stat.size) for name, stat in result.items()] == [("b/c", 5), ("z", 3)]
    assert abs(result["z"].modified - time.time()) < 600
    storage.delete("a/z")
    assert (list(storage.scan("a")), storage.read("a/b/c")) == (["b/c"], b"a/b/c")


def test_a_conflicting_update_retries_from_the_newer_file(storage):
    if not storage.remote:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: storage.update("a/n", lambda old: (old or b"") + b"x"), range(20)))
        assert storage.read("a/n") == b"x" * 20
        return
    rivals = [b"second", b"first"]

    def change(old):
        if rivals:
            storage.write("a/n", rivals.pop())
        return (old or b"") + b" and ours"

    storage.update("a/n", change)
    assert storage.read("a/n") == b"second and ours"


@servers.on_both_servers
def test_a_listing_continues_past_its_first_page(bucket):
    storage = open_storage(bucket)
    storage._client().meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    for number in range(7):
        storage.write(f"many/{number}", b"")
    assert list(storage.scan("many")) == list("0123456")


def test_an_open_local_file_outlives_its_name(tmp_path):
    storage = Directory(str(tmp_path))
    storage.write("file", b"0123456789")
    file = storage.open("file")
    storage.delete("file")
    assert file.read(2, 3) == b"234"


def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    storage = Directory(str(tmp_path))
    storage.write("file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match=r"No space left on device\. Free some space"):
        storage.write("file", b"new")
    assert (storage.read("file"), storage.scan("tmp")) == (b"old", {})


@pytest.mark.parametrize(
    "url", ["s3://", "s3:///x", "s3://key:hunter2@b/x", "s3://b/../x", "gs://b/x", "s3:/b/x", "http://", "https:///x"]
)
def test_an_invalid_location_is_refused_and_not_printed(url):
    with pytest.raises(UsageError) as refusal:
        open_storage(url)
    assert "hunter2" not in str(refusal.value)
