"""Offload bundles, as clang and its linker write them."""

import struct
import subprocess
import zlib

import pytest

from build_farm.elf import InvalidObjectError, read_object
from build_farm.elf.bundles import embedded_objects, is_bundle, unbundle
from tests.support.clang import compile_hip

TARGETS = ("gfx942", "gfx950")
KERNEL = 'extern "C" __global__ void {}(int *x) {{ *x = 1; }}\n'
# What clang's host code calls, which HIP's headers would declare.
RUNTIME = """
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
"""


def contents(objects):
    return [(code.target, *code.entry_points) for code in map(read_object, objects)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "one.co"
    return compile_hip(path, KERNEL.format("one"), "--offload-device-only", targets=TARGETS).read_bytes()


def with_zlib(plain, size=None):
    return struct.pack("<4sHHI8x", b"CCOB", 1, 0, size or len(plain)) + zlib.compress(plain)


def test_a_bundle_holds_an_object_for_each_target(plain):
    assert contents(unbundle(plain)) == [("gfx942", "one"), ("gfx950", "one")]
    assert unbundle(with_zlib(plain)) == unbundle(plain)
    assert is_bundle(plain) and not is_bundle(unbundle(plain)[0])


@pytest.mark.parametrize("version", [2, 3])
def test_a_compressed_bundle_is_read(tmp_path, monkeypatch, version):
    monkeypatch.setenv("COMPRESSED_BUNDLE_FORMAT_VERSION", str(version))
    data = compile_hip(
        tmp_path / "k.co", KERNEL.format("k"), "--offload-device-only", "--offload-compress"
    ).read_bytes()
    assert data.startswith(b"CCOB" + bytes([version])) and contents(unbundle(data)) == [("gfx942", "k")]
    with pytest.raises(InvalidObjectError, match="truncated"):
        unbundle(data[:-20])


def test_a_shared_library_has_the_bundles_of_all_its_files(tmp_path, hip_library):
    files = [
        compile_hip(
            tmp_path / f"{name}.o", RUNTIME + KERNEL.format(name), "-c", "-fPIC", "-fhip-new-launch-api", *flags
        )
        for name, flags in {"a": [], "b": ["--offload-compress"], "c": []}.items()
    ]
    subprocess.run(["cc", "-shared", *files, "-o", tmp_path / "module.so"], check=True)
    assert contents(embedded_objects((tmp_path / "module.so").read_bytes())) == [("gfx942", name) for name in "abc"]
    assert embedded_objects(hip_library.read_bytes()) == []


def test_a_damaged_bundle_is_refused(plain):
    for data, cause in [
        (plain[:-1], "truncated"),
        (plain[:30], "truncated"),
        (plain + b"\0\0junk", "no offload bundle at byte"),
        (with_zlib(plain, 100), "truncated or corrupt"),
        (struct.pack("<4sHH", b"CCOB", 4, 1), "unsupported: version 4"),
        (struct.pack("<4sHHQQ8x", b"CCOB", 3, 1, 40, 2**40), "the limit is"),
    ]:
        with pytest.raises(InvalidObjectError, match=cause):
            unbundle(data)
