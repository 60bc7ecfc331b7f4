"""Whether what one compile made serves another, on another machine."""

import pytest

from build_farm.trace.commands import Command
from build_farm.trace.recipes import recipe_difference, recipe_of

BUILT = "nvcc -O2 -isystem /usr/include/a -gencode=arch=compute_90,code=sm_90"


def recipe(project, root, flags):
    words = (*flags.split(), "-Iinclude", "one.cu", "-o", f"{root}/one.so")
    return recipe_of(Command(words, str(project.folder), {}), root)


@pytest.mark.parametrize(
    ("wanted", "exact", "difference"),
    [
        ("/opt/bin/nvcc -O2 -isystem /opt/b -gencode=arch=compute_90,code=sm_90", True, ""),
        ("nvcc -O2 -gencode arch=compute_80,code=sm_80 -arch sm_90a", False, ""),
        (
            "nvcc -O2 -arch=sm_90a",
            True,
            "the command now has -arch=sm_90a and lacks -gencode=arch=compute_90,code=sm_90",
        ),
        (f"{BUILT} -DSCALE=1/3", False, "the command now has -DSCALE=1/3"),
    ],
)
def test_flags_count_but_paths_do_not_and_architectures_only_if_exact(project, tmp_path, wanted, exact, difference):
    built = recipe(project, tmp_path / "build", BUILT)
    assert recipe_difference(built, recipe(project, tmp_path / "serve", wanted), exact=exact) == difference


def test_a_changed_header_counts_and_a_missing_one_does_not(project, tmp_path):
    project.write("one.cu", "#include <tile.h>")
    header = project.write("include/tile.h", "#define TILE 64")
    built = recipe(project, tmp_path, BUILT)
    header.write_text("#define TILE 32")
    assert recipe_difference(built, recipe(project, tmp_path, BUILT), exact=False) == "tile.h changed"
    header.unlink()
    assert recipe_difference(built, recipe(project, tmp_path, BUILT), exact=False) == ""


def test_a_bom_and_crlf_change_nothing(project, tmp_path):
    source = project.write("one.cu", "#include <tile.h>\n")
    project.write("include/tile.h", "#define TILE 64\n")
    built = recipe(project, tmp_path, BUILT)
    source.write_bytes(b"\xef\xbb\xbf#include <tile.h>\r\n")
    assert recipe(project, tmp_path, BUILT) == built


@pytest.mark.parametrize("flags", ["-DN=1 -DN=2", "-DN -UN", "-O0 -O3", "-ffast-math -fno-fast-math", "-D N=1 -D N=2"])
def test_the_order_of_flags_counts_where_the_last_one_wins(project, tmp_path, flags):
    words = flags.split()
    swapped = " ".join(words[len(words) // 2 :] + words[: len(words) // 2])
    built = recipe(project, tmp_path, f"cc -g {flags}")
    assert recipe(project, tmp_path, f"cc {flags} -g") == built
    assert "in that order" in recipe_difference(built, recipe(project, tmp_path, f"cc -g {swapped}"), exact=False)


@pytest.mark.parametrize("script", ["CFLAGS={} make", "env CFLAGS={} make", "export CFLAGS={}; make"])
def test_a_variable_that_a_shell_gives_to_make_counts(tmp_path, script):
    (tmp_path / "Makefile").write_text("one.so:")
    commands = (Command(("sh", "-c", script.format(flag)), str(tmp_path), {}) for flag in ("-DN=1", "-DN=2"))
    built, wanted = (recipe_of(part, tmp_path) for command in commands for part in command.parts())
    assert recipe_difference(built, wanted, exact=False) == "the command now has CFLAGS=-DN=2 and lacks CFLAGS=-DN=1"
