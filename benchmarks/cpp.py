"""Building instances of a HIP template, against `make -j` with the same clang and flags."""

import argparse
import itertools
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from elftools.elf.elffile import ELFFile

from benchmarks.measuring import environment, spread, timed
from benchmarks.workloads import ROOT
from build_farm.model.targets import TARGETS
from build_farm.toolchains.clang.compile import controls_module
from build_farm.toolchains.clang.installation import DEVICE_ONLY, Tools, describe
from build_farm.workers.machine import usable_cores

TARGET = "gfx942"
MATRIX = {"TILE_M": [16, 32, 48, 64, 80], "COLUMNS": [16, 32, 48, 64], "TILE_WAVES": [1, 2, 3, 4, 8]}
INSTANCE = "gemm<TILE_M, COLUMNS * TILE_WAVES, TILE_WAVES>"
PARAMETERS = "const bf16 *, const bf16 *, bf16 *, int, int, int"


def write_project(folder: Path, tools: Tools) -> None:
    shutil.copytree(ROOT / "manifests/cpp", folder, dirs_exist_ok=True)
    entry = {"name": "gemm", "source": "gemm.hip", "function": INSTANCE, "matrix": MATRIX, "block": "TILE_WAVES * 64"}
    (folder / "bench.yaml").write_text(json.dumps({"version": 1, "name": "bench", "targets": TARGET, "kernels": entry}))

    # A user with no ROCm prepares these once, so they are not timed.
    (folder / "prelude.h").write_text("#include <__clang_hip_runtime_wrapper.h>\n#include <hip/hip_runtime.h>\n")
    (folder / "instance.hip").write_text(f'#include "gemm.hip"\ntemplate __global__ void {INSTANCE}({PARAMETERS});\n')
    assemble = [
        tools.clang,
        "--target=amdgcn-amd-amdhsa",
        "-nogpulib",
        "-c",
        "-emit-llvm",
        "-Xclang",
        "-disable-llvm-passes",
    ]
    module = controls_module(TARGETS[TARGET]).encode()
    subprocess.run([*assemble, "-x", "ir", "-", "-o", folder / "controls.bc"], input=module, check=True)

    flags = [*DEVICE_ONLY, f"--offload-arch={TARGET}", "-O3", "-std=c++17", "-mcode-object-version=5"]
    compiler = shlex.join([tools.clang, *flags, "--no-gpu-bundle-output", "-isystem", tools.hip_headers])
    link = " ".join(
        f"-Xclang -mlink-builtin-bitcode -Xclang {shlex.quote(it)}" for it in (*tools.bitcode, "controls.bc")
    )
    rules = {
        f"$(OUT)/{number}.hsaco": " ".join(f"-D{name}={value}" for name, value in zip(MATRIX, values, strict=True))
        for number, values in enumerate(itertools.product(*MATRIX.values()))
    }
    (folder / "Makefile").write_text(
        f"all: {' '.join(rules)}\n"
        "PRELUDE = $(if $(PCH),-Xclang -include-pch -Xclang $(PCH),-include prelude.h)\n"
        f"$(OUT)/prelude.pch:\n\t{compiler} -S -fpch-instantiate-templates -Xclang -emit-pch prelude.h -o $@\n"
        + "".join(
            f"{it}: $(PCH)\n\t{compiler} {link} $(PRELUDE) {macros} instance.hip -o $@\n"
            for it, macros in rules.items()
        )
    )


def machine_code(folder: Path) -> list[bytes]:
    def text(path: Path) -> bytes:
        with path.open("rb") as file:
            return ELFFile(file).get_section_by_name(".text").data()

    return sorted(map(text, folder.glob("*.hsaco")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, jobs = parser.parse_args().rounds, usable_cores()
    with tempfile.TemporaryDirectory() as scratch:
        project, kept = Path(scratch, "project"), Path(scratch, "kept")
        write_project(project, msgspec.json.decode(describe({}).tools, type=Tools))

        def ours(*arguments: object, home: Path) -> None:
            command = [sys.executable, "-m", "build_farm", *map(str, arguments), "--store", home / "store"]
            subprocess.run(command, env=environment(XDG_CACHE_HOME=home), check=True, capture_output=True)

        def build(folder: Path) -> None:
            ours("build", project / "bench.yaml", "-j", jobs, home=folder)

        def make(folder: Path, *variables: str) -> list[bytes]:
            subprocess.run(["make", "-s", f"-j{jobs}", "-C", project, f"OUT={folder}", *variables], check=True)
            return machine_code(folder)

        contenders = {
            "build-farm": build,
            "make -j": make,
            "make -j, with a precompiled header": lambda folder: make(folder, f"PCH={folder}/prelude.pch"),
        }
        times, outputs = timed(contenders, rounds)
        build(kept)
        ours("export", "bench", "--to", kept, home=kept)
        expected = machine_code(kept)
        if any(output not in (None, expected) for output in outputs):
            sys.exit("our machine code differs from the baseline's")
        median = statistics.median(times["build-farm"])
        print(f"{len(expected)} instances for {TARGET}, {jobs} jobs, with the same machine code")
        for name, seconds in times.items():
            print(f"  {name}: {spread(seconds)}: {statistics.median(seconds) / median:.2f}x our time")
        print(f"  our rebuild with nothing changed: {spread(timed({'': lambda _: build(kept)}, 5)[0][''])}")


if __name__ == "__main__":
    main()
