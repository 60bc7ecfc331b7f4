"""From entries to variants: what is planned, and what is refused."""

import pytest
import triton

from build_farm.model.targets import TARGETS
from tests.support.project import SCALE, SCALE_ENTRY, statuses

pytestmark = pytest.mark.triton


def planned(project, *fields):
    return [tuple(v[field] for field in fields) for v in project.json("plan", "demo.yaml")["variants"]]


def test_configs_times_matrix_less_exclude_on_each_target(project):
    project.kernels(SCALE)
    project.manifest(
        """
        - name: scale
          kernel: ops:scale
          signature: {x: "*fp32:16:large", n: i32, BLOCK: constexpr}
          configs: [{num_warps: 2, waves_per_eu: 1}, {num_warps: 2, waves_per_eu: 2}]
          matrix: {BLOCK: [64, 128]}
          exclude: [{target: GFX942, BLOCK: 64, waves_per_eu: [2, 3]}]
        """,
        targets='"gfx942:xnack-", SM_90',
    )
    assert planned(project, "target", "config") == [
        ("gfx942", {"num_warps": 2, "waves_per_eu": 1, "BLOCK": 64}),
        ("gfx942", {"num_warps": 2, "waves_per_eu": 1, "BLOCK": 128}),
        ("gfx942", {"num_warps": 2, "waves_per_eu": 2, "BLOCK": 128}),
        ("sm_90", {"num_warps": 2, "BLOCK": 64}),
        ("sm_90", {"num_warps": 2, "BLOCK": 128}),
    ]
    assert not project.store.exists()


def test_amd_builds_unsized_pointers_all_small_and_all_large(project):
    project.kernels("@triton.jit(do_not_specialize=['d'])\ndef k(a, b, c: tl.const, d):\n    pass")
    signature = '{a: "*i8", b: "*i8:16:small", c: "*i8", d: "*i8:16"}'
    project.manifest(f'- {{name: k, kernel: "ops:k", signature: {signature}}}', targets="gfx950, sm_90")
    assert [" ".join(signature.values()) for (signature,) in planned(project, "signature")] == [
        "*i8:small *i8:16:small *ki8:small *i8:large",
        "*i8:large *i8:16:small *ki8:large *i8:large",
        "*i8 *i8:16 *ki8 *i8",
    ]


def test_one_true_and_one_point_zero_are_three_variants(project):
    project.kernels("@triton.jit\ndef k(x, V: tl.constexpr):\n    tl.store(x, V)")
    project.manifest('- {name: k, kernel: "ops:k", signature: {x: "*fp32:small"}, matrix: {V: [1, true, 1.0, 1, "1"]}}')
    assert [repr(config["V"]) for (config,) in planned(project, "config")] == ["1", "True", "1.0", "'1'"]


def test_autotune_supplies_its_configs_unless_the_manifest_sets_what_it_tunes(project):
    project.kernels(
        """
        @triton.autotune([triton.Config({"BLOCK": 64}, num_warps=2), triton.Config({"BLOCK": 128})], key=[])
        @triton.heuristics({"EVEN": lambda args: True})
        @triton.jit
        def k(BLOCK: tl.constexpr, EVEN: tl.constexpr):
            pass
        """
    )
    project.manifest(
        """
        - {name: all, kernel: "ops:k", matrix: {EVEN: [true, false]}, exclude: {BLOCK: 128, EVEN: false}}
        - {name: own, kernel: "ops:k", configs: {BLOCK: 32, EVEN: true}}
        """
    )
    found = [(name, c["BLOCK"], c["EVEN"], c.get("num_warps")) for name, c in planned(project, "name", "config")]
    assert found == [("all", 64, True, 2), ("all", 128, True, 4), ("all", 64, False, 2), ("own", 32, True, None)]


def test_kernels_build_from_any_file_and_for_every_target(project):
    project.write("pkg/__init__.py", "")
    project.kernels(SCALE, "pkg/inner.py")
    project.write("pkg/outer.py", "from .inner import scale\nclass Ops:\n    scale = scale")
    project.kernels(SCALE, "odd-folder/json.py")
    project.kernels(SCALE + "assert triton.runtime.driver.active.get_current_target().warp_size", "my.kernel.py")
    places = ["pkg/outer.py:Ops.scale", "odd-folder/json.py:scale", "my.kernel.py:scale"]
    entries = [
        SCALE_ENTRY.replace("ops:scale", place).replace("name: scale", f"name: k{at}").replace(", 128", "")
        for at, place in enumerate(places)
    ]
    targets = [name for name in TARGETS if name != "gfx1250-strict"] + ["gfx1150", "sm_87"]
    top = "define_targets: {gfx1150: {like: gfx1151}, sm_87: {lds_bytes: 166912}}\n"
    project.manifest("".join(entries), targets=", ".join(targets), top=top)
    report = project.build()
    assert statuses(report) == {"k0": "built", "k1": "built", "k2": "built"}
    assert report["compiled"] == len({variant["digest"] for variant in report["variants"]}) == len(targets)


def test_gfx1250_strict_has_its_own_code_or_names_the_triton_that_lacks_it(project):
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY.replace(", 128", ""), targets="gfx1250, gfx1250-strict")
    if triton.__version__.startswith("3.9."):
        assert len({variant["digest"] for variant in project.build()["variants"]}) == 2
    else:
        assert f"Triton {triton.__version__} does not support gfx1250-strict" in project.problems()[0]


def test_a_gluon_layout_can_be_a_constexpr(project):
    project.write(
        "ops.py",
        """
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl
        WIDE = gl.constexpr(gl.BlockedLayout([4], [64], [4], [0]))
        NARROW = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 64], [1, 4], [1, 0]))

        @gluon.jit
        def fill(x, LAYOUT: gl.constexpr):
            gl.store(x + gl.arange(0, 1024, layout=LAYOUT), 1.0)
        """,
    )
    matrix = '{LAYOUT: [{ref: "ops:WIDE"}, {ref: "ops:NARROW"}]}'
    project.manifest(f'- {{name: fill, kernel: "ops:fill", signature: {{x: "*fp32:16:small"}}, matrix: {matrix}}}')
    assert len({variant["digest"] for variant in project.build()["variants"]}) == 2


def test_every_error_is_reported_at_once_with_its_line_and_a_remedy(project):
    project.kernels(SCALE + "guessed = triton.heuristics({'BLOCK': len})(scale)\nnumber = 3")
    project.write("broken.py", "\nraise ValueError('no luck')")
    project.manifest(
        """
        - name: typos
          kernel: ops:scale
          signature: {x: *bf16:16, m: i32}
          configs:
            - {BLOCK: 64, num_warp: 8}
            - {num_warps: 3}
            - {BLOCK: 64, BLOCK: 32, num_stages: two}
          targets: [gfx924]
          limit: {spills: 0}
        - {name: a, kernel: "opps:scale"}
        - {name: b, kernel: "ops:scael"}
        - {name: c, kernel: "broken:k"}
        - {name: d, kernel: "ops:number"}
        - {name: e, kernel: "op.py:scale"}
        - {name: f, kernel: "ops:guessed", signature: {x: "*bfloat16", n: "i32:8"}}
        - {name: g, kernel: "ops:scale", signature: {x: "*i8", n: i32}, configs: {BLOCK: 4}, exclude: {BLOCK: 4}}
        """
    )
    expected = [
        ("8: `*bf16:16` is not quoted", 'did you mean "*bf16:16"?'),
        ("8: missing argument `n`", "add it to `signature`"),
        ("8: unknown argument `m`", "BLOCK, n, x"),
        ("10: unknown key `num_warp`", "did you mean `num_warps`?"),
        ("11: Triton refuses these options", "power of 2"),
        ("11: missing constexpr `BLOCK`", "`configs` or `matrix`"),
        ("12: duplicate key `BLOCK`", "keep one"),
        ("12: the option `num_stages` cannot be 'two'", "like its default"),
        ("13: unknown target `gfx924`", "did you mean `gfx942`?"),
        ("14: unknown key `limit`", "did you mean `limits`?"),
        ("15: importing `opps` failed", "did you mean `ops`?"),
        ("16: `ops` has no `scael`", "did you mean `scale`?"),
        ("17: importing `broken` failed: ValueError: no luck", "broken.py:2"),
        ("18: `ops:number` is a int, not a kernel", "@triton.jit"),
        ("19: there is no file `op.py`", "did you mean `ops.py`?"),
        ("20: `n`: `i32:8` has an unknown suffix", ":16"),
        ("20: `x`: `*bfloat16` is not a type", "did you mean `bf16`?"),
        ("20: missing constexpr `BLOCK`", "@heuristics"),
        ("21: the entry `g` yields nothing", "loosen `exclude`"),
    ]
    problems = project.problems()
    assert len(problems) == len(expected), "\n".join(problems)
    for problem, (start, hint) in zip(problems, expected, strict=True):
        assert problem.startswith(start) and hint in problem, problem
