"""Reading C++ with no compiler: which headers a file may read, and what its kernel's parameters are called."""

import pytest

from build_farm.elf.signatures import argument_type, demangle
from build_farm.model.cpp_names import is_named, split_function
from build_farm.toolchains.cpp.declarations import parameter_names
from build_farm.toolchains.cpp.includes import Includes, Place, place_of


@pytest.fixture
def scan(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    folders = [place_of("inc"), Place("", str(project.folder / "usr/include"))]
    return lambda *hints: Includes(place_of("src/k.hip"), folders, [], hints)


def test_every_header_that_any_config_could_read_is_found(project, scan):
    read = ["src/near.h", "inc/near.h", "inc/sub/angled.h", "up.h", "src/spliced.h", "src/tested.h", "src/named.h"]
    for name in [*read, "src/hinted.h", "src/unrelated.h", "src/sub/angled.h", "usr/include/deep.h"]:
        project.write(name, "")
    project.write("usr/include/vector", '#include "deep.h"\n#include <vector>')
    project.write(
        "src/k.hip",
        """
        #if 0
        #  include /* why */ "near.h"
        #endif
        #include<sub/angled.h>
        #include "../up.h"
        #include \\
          "spliced.h"
        #if __has_include("tested.h")
        #define HEADER "named.h"
        #include HEADER
        #include <vector>
        #include "absent.h"
        """,
    )
    includes = scan("hinted.h")
    assert set(includes.paths) == {*read, "src/k.hip", "src/hinted.h"}
    assert set(includes.system) == {str(project.folder / "usr/include" / name) for name in ("vector", "deep.h")}

    project.write("usr/include/deep.h", "// newer")
    assert scan("hinted.h").digest == includes.digest and scan().system_digest != includes.system_digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_how_a_file_was_saved_changes_no_digest(project, scan, encoding):
    project.write("src/a.h", "")
    file = project.write("src/k.hip", '#include "a.h"\n// größe\n')
    clean = scan().digest
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert scan().digest == clean


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("__global__ void __launch_bounds__(64) k(const T *__restrict__ x, int n = f(1, 2)) { g(x); }", ("x", "n")),
        ("__global__ void k(A<int, (1 < 2)> a, float b[4], /* int c, */ unsigned long d) {}", ("a", "b", "d")),
        ("__global__ void k(int *, int);\n__global__ void k(int *a, int b) {}\nvoid k(int host) {}", ("a", "b")),
        ("__global__ void kk(int a) {} __global__ void k() {}", ()),
        ("__global__ void k(int a, int b) {} __global__ void k(int b, int a) {}", None),
        ("__global__ void k(int a, unsigned int) {}", None),
        ("__global__ void k(int a, const T) {}", None),
        ("__global__ void k(Args... all) {}", None),
        ("__global__ void k(COMMON, int a) {}", None),
        ("__global__ void k(int a\n#if B\n, int b\n#endif\n) {}", None),
    ],
)
def test_parameters_are_named_only_where_the_declaration_is_clear(source, names):
    assert parameter_names("k", [source]) == names


def test_a_mangled_name_gives_the_types_and_can_be_abbreviated():
    name = demangle("_ZN2ns1kIDF16bLi4EEEvPKT_PPfPcjNS_1SIiLi3EEE")
    assert list(map(argument_type, split_function(name)[1])) == ["*kbf16", "pointer", "pointer", "u32", ""]
    assert all(is_named(name, given) for given in (name, "ns::k", "ns::k<std::bfloat16_t,4>"))
    assert not any(is_named(name, given) for given in ("k", "ns::k<float, 4>", "ns::k(int)"))
    assert demangle("plain") == demangle("_Zinvalid") == ""
