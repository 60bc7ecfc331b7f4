"""Fat binaries, as nvcc writes them."""

import subprocess

import pytest

from build_farm.elf import InvalidObjectError, read_object
from build_farm.elf.fatbin import embedded_cubins


def compiled(project, *flags):
    source = project.write("one.cu", 'extern "C" __global__ void one(int *x) { *x = 1; }')
    subprocess.run(["nvcc", "-c", *flags, source, "-o", source.with_suffix(".o")], check=True)
    return source.with_suffix(".o").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["none", "speed", "size"])
def test_cubins_are_read_whatever_their_compression(project, mode):
    targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
    binary = compiled(project, *targets, f"--compress-mode={mode}", *(["-Xfatbin=-compress-all"] * (mode != "none")))
    assert (binary.count(b"\x7fELF\x02\x01\x01") == 3) or mode != "none"
    objects = map(read_object, embedded_cubins(binary))
    assert sorted((code.target, *code.entry_points) for code in objects) == [("sm_80", "one"), ("sm_90", "one")]
    with pytest.raises(InvalidObjectError, match="truncated or corrupt"):
        embedded_cubins(binary[: len(binary) // 2])


@pytest.mark.slow
def test_ptx_alone_is_told_from_no_cuda_code(project):
    assert embedded_cubins(compiled(project, "-gencode=arch=compute_90,code=compute_90")) == []
    with open("/bin/sh", "rb") as program:
        assert embedded_cubins(program.read()) is None
