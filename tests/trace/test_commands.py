"""Which of the programs that a process starts are compiles."""

import os

import pytest

from build_farm.trace.commands import Command, compile_in


def compile_of(script, folder="/project", **env):
    return compile_in(Command(("sh", "-c", script), str(folder), {"PATH": os.environ["PATH"]} | env))


@pytest.mark.parametrize(
    ("script", "compiler", "sources", "output"),
    [
        ("g++ -shared a.cpp 'b c.cc' -o m.so", "g++", ["/project/a.cpp", "/project/b c.cc"], "/project/m.so"),
        (
            "cd sub && A=1 ccache /opt/bin/hipcc -c a.hip -o a.o 2>&1",
            "hipcc",
            ["/project/sub/a.hip"],
            "/project/sub/a.o",
        ),
        ("nvcc -c a.cu -o a.o\nc++ a.o -shared -o /out/m.so", "nvcc", ["/project/a.cu"], "/out/m.so"),
        ("env -i timeout 5 x86_64-linux-gnu-gcc-12 -xc - -o a", "x86_64-linux-gnu-gcc-12", ["-"], "/project/a"),
        ('"$CXX" a.cpp', "my-compiler", ["/project/a.cpp"], "/project"),
        ("bash -lc 'clang++-22 a.cpp -o a'", "clang++-22", ["/project/a.cpp"], "/project/a"),
        ("cmake --build .", "cmake", [], "/project"),
    ],
)
def test_a_compile_is_found_with_its_sources_and_output(script, compiler, sources, output):
    assert compile_of(script, CXX="/bin/my-compiler")[:3] == (compiler, tuple(sources), output)


@pytest.mark.parametrize(
    "script",
    [
        "nvcc --version",
        "c++ -v",
        "gcc -E a.c",
        "hipcc -mllvm -x -x hip -c /dev/null -o /dev/null",
        "echo 'int main(){}' | cc -xc - -o /dev/null",
        "g++ a.o -o a",
        "cat gcc a.c",
        "which c++",
        "ninja --version",
        "echo 'open",
        "",
    ],
)
def test_probes_links_and_other_programs_are_no_compiles(script):
    assert compile_of(script) is None


@pytest.mark.parametrize(
    ("tool", "file", "text"),
    [
        ("ninja", "build.ninja", "rule cc\n  command = cc -c $in -o $out\n  description = CC\nbuild a.o: cc a.c\n"),
        ("make", "Makefile", "a.o: a.c\n\t@cc -c $< -o $@\n"),
    ],
)
def test_a_build_tool_compiles_only_if_it_has_work_to_do(tool, file, text, project):
    project.write(f"sub/{file}", text)
    source = project.write("sub/a.c", "int a;")
    found = compile_of(f"{tool} -C sub", project.folder)
    assert found[:3] == ("cc", (str(source),), str(source.with_suffix(".o")))
    assert not source.with_suffix(".o").exists()
    assert os.system(f"{tool} -C {source.parent} >/dev/null") == 0
    assert compile_of(f"{tool} -C sub", project.folder) is None
