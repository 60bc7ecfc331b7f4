"""Chromium, and a build result of any size to open in it."""

import contextlib
import random
import shutil

from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Constant
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import Position
from build_farm.model.results import BuildResult, PlannedVariant, VariantResult
from build_farm.model.shapes import Values
from build_farm.model.targets import TARGETS
from build_farm.model.variants import Built, Failed, Kernel, Origin, Parameter, Resources, Specialization

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=[*_QUIET, "--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


def large_result(count, kernel_name="gemm_kernel"):
    """Variants of 25 entries on four targets, each for its own range of M. One in 101 fails."""
    chance, targets = random.Random(0), [TARGETS[name] for name in ("gfx942", "gfx950", "gfx1250", "sm_90")]
    kernel = Kernel("triton", "ops", kernel_name, fingerprint(), (Parameter("x"), Parameter("GRID", True)), {})

    def result(number):
        grid, entry, target = number // 100, f"gemm{number // 4 % 25}", targets[number % 4]
        config = {"BLOCK_M": 16 << grid // 25 % 4, "BLOCK_N": 64, "BLOCK_K": 128, "GRID": grid}
        origin = Origin(
            entry,
            config,
            covers=({"M": Values.of([range(grid * 64 + 1, grid * 64 + 65)]), "N": Values.of([range(256, 513, 256)])},),
        )
        at, specialization = Position("large.yaml", 5), Specialization(("*bf16:16", Constant(grid)))
        variant = PlannedVariant(f"{number:012x}", "large", at, target, kernel, specialization, origin)
        if number % 101 == 100:
            return VariantResult(variant, "failed", failure=Failed("crash", "LLVM ERROR: no", "LLVM ERROR: no"))
        usage = Resources(chance.randrange(65_536), 256, chance.randrange(255), int(number % 50 == 0), 0)
        built = Built(fingerprint(number), 9_000, TypedLaunch("k", 256, 0, ()), usage)
        return VariantResult(variant, "built", built, seconds=chance.random())

    return BuildResult({}, (), count, tuple(map(result, range(count))), (), {"planning": 9.0, "compiling": 900.0})
