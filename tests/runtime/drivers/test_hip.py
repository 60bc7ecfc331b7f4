"""What only the HIP driver does."""

import re
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

import build_farm.runtime.drivers.hip
from tests.support.project import REPOSITORY


def test_every_symbol_that_we_call_is_in_a_real_libamdhip64():
    library = REPOSITORY / ".tools/hip/lib/libamdhip64.so"
    if not library.exists():
        pytest.skip("needs conda-forge's hip-runtime-amd in .tools/hip; .ci/run installs it")
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    called = set(re.findall(r'"(hip[A-Z]\w+)"', Path(build_farm.runtime.drivers.hip.__file__).read_text()))
    assert len(called) > 10
    # Only cluster launches look this one up. They need gfx1250, so a ROCm far newer than conda-forge's 6.3.
    assert called - exported <= {"hipDrvLaunchKernelEx"}
