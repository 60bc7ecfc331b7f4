"""The checks at build time, on real code objects that are wrong in one way each."""

import msgspec
import pytest

from build_farm import api
from build_farm.analysis.limits import overruns
from build_farm.model.targets import TARGETS
from build_farm.model.variants import Resources, Specialization
from build_farm.toolchains.base import Compiled
from build_farm.workers.checks import check_object
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(("target", "other"), [("gfx942", "gfx950"), ("sm_90", "sm_80")])
def test_an_object_that_is_wrong_in_any_way_is_refused(built, target, other):
    shard = next(s for s in api.export("demo", built.folder / "out", store=built.store).shards if s.target == target)
    variant = shard.variants[0]
    code = next((built.folder / "out").glob(f"{variant.built.digest[7:]}.*")).read_bytes()

    def check(code=code, target=target, specialization=variant.specialization, **changes):
        launch = msgspec.structs.replace(variant.built.launch, **changes)
        return check_object(Compiled(code, launch, 0), specialization, TARGETS[target])

    assert check() == msgspec.structs.replace(variant.built, ir_digest="")
    assert "not a valid ELF" in check(code=b"").message
    assert "cannot be used" in check(code=code[: len(code) // 2]).message
    assert f"is for {target}, not {other}" in check(target=other).message
    assert "lacks the entry symbol other" in check(symbol="other").message
    assert "the launch has 1024" in check(threads=1024).message
    assert "a launch would pass [8, 8, 8, 8]" in check(specialization=Specialization(("*fp32", "i64"))).message


def test_cubins_report_spills_and_may_print(project):
    project.kernels(
        '@triton.jit\ndef talk(x):\n    tl.device_print("x", tl.load(x))\n    tl.device_assert(tl.load(x) > 0)'
    )
    project.manifest(
        f"""
        - {{name: talk, kernel: "ops:talk", signature: {{x: "*fp32"}}, configs: {{debug: true}}}}
        - name: tight
          kernel: {REPOSITORY}/manifests/kernels/example_gemm.py:gemm_kernel
          signature: {{x: "*bf16:16", w: "*bf16:16", out: "*bf16:16", M: i32, N: "i32:16", K: "i32:16"}}
          configs: {{BLOCK_M: 32, BLOCK_N: 128, BLOCK_K: 32, num_warps: 2, maxnreg: 48}}
        """,
        targets="sm_80, sm_90, sm_100",
    )
    for variant in project.build()["variants"]:
        usage = variant["resources"]
        assert (usage["spills"] > 0) == (variant["name"] == "tight"), variant
        assert 0 < usage["registers"] <= 48 and usage["scratch_bytes"] > 0


@pytest.mark.parametrize(
    ("target", "usage", "limits", "message"),
    [
        ("gfx950", {"lds_bytes": 165_888}, {}, "LDS: needs 165,888 bytes; gfx950 has 163,840"),
        ("gfx950", {"lds_bytes": 163_840, "threads": 1024}, {}, None),
        ("gfx950", {"lds_bytes": 165_888}, {"lds_bytes": 10**6}, "gfx950 has 163,840"),
        ("gfx942", {"registers": 129}, {"registers": 128}, "needs 129; the manifest's limit is 128"),
        ("sm_90", {"registers": 65, "threads": 1024}, {}, "at 65 registers each, sm_90 has room for 896"),
        ("sm_90", {"registers": 64, "threads": 1024}, {}, None),
        ("sm_100", {"tensor_memory_columns": 1024}, {}, "needs 1,024 columns; sm_100 has 512"),
    ],
)
def test_an_overrun_names_need_and_limit(target, usage, limits, message):
    exceeded = overruns(msgspec.structs.replace(Resources(0, 64, 8, 0, 0), **usage), TARGETS[target], limits)
    assert [message in overrun.message for overrun in exceeded] == ([True] if message else [])
