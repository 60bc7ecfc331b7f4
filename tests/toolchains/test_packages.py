"""Identifying an installed compiler by its files."""

import _ctypes
from pathlib import Path

from elftools.elf.elffile import ELFFile

from build_farm.toolchains.common.packages import file_hash, library_hash


def test_a_library_counts_by_every_byte_that_is_loaded_and_any_other_file_whole(tmp_path):
    library, data = tmp_path / "library.so", Path(_ctypes.__file__).read_bytes()

    def hash_with_flip(*places):
        library.write_bytes(bytes(byte ^ (at in places) for at, byte in enumerate(data)))
        return library_hash(library)

    with open(_ctypes.__file__, "rb") as file:
        end = max(segment["p_offset"] + segment["p_filesz"] for segment in ELFFile(file).iter_segments())
    assert hash_with_flip(end) == hash_with_flip() != hash_with_flip(end - 1)
    for other in (b"", b"text" * 100, data[: end - 1]):
        library.write_bytes(other)
        assert library_hash(library) == file_hash(library)
