"""The contract that every kind of storage keeps."""

import os

import pytest

from build_farm import StoreError
from build_farm.store.directory import Directory


@pytest.fixture
def storage(tmp_path):
    return Directory(str(tmp_path / "store"))


def test_what_is_absent_is_none(storage):
    storage.delete("a/b")
    assert (storage.read("a/b"), storage.open("a/b"), storage.list("a")) == (None, None, [])


def test_files_are_written_listed_replaced_and_deleted(storage):
    for name in ("a/z", "a/b/c", "ab/c", "a/z"):
        storage.write(name, name.encode())
    assert storage.list("a") == ["b/c", "z"]
    storage.delete("a/z")
    assert (storage.list("a"), storage.read("a/b/c")) == (["b/c"], b"a/b/c")


def test_an_open_file_is_read_in_parts_and_outlives_its_name(storage):
    storage.write("file", b"0123456789")
    file = storage.open("file")
    storage.delete("file")
    assert (file.size, file.read(2, 3), file.read(8, 2**40)) == (10, b"234", b"89")


def test_a_full_disk_is_named_and_leaves_the_old_file(storage, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    storage.write("file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match=r"No space left on device\. Free some space"):
        storage.write("file", b"new")
    assert (storage.read("file"), storage.list("tmp")) == (b"old", [])
