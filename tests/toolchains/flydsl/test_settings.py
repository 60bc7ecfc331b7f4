"""FlyDSL's settings, and constexprs that compare equal, from the trace to the launch."""

import json
from importlib.metadata import version

import pytest

from build_farm import api

KERNELS = """
import contextlib, os
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.compiler.llvm_options import llvm_options

@flyc.kernel
def put_kernel(x: fx.Pointer, VALUE: fx.Constexpr):
    x[0] = fx.Float32(VALUE * len(repr(VALUE)))

@flyc.jit
def put(x: fx.Pointer, VALUE: fx.Constexpr):
    put_kernel(x, VALUE).launch(grid=(1, 1, 1), block=(64, 1, 1))

def launch(value=1, options=None, **variables):
    os.environ.update(variables)
    try:
        with llvm_options(options or {}):
            put(flyc.from_c_void_p(fx.Float32, 4096), value)
    finally:
        for name in variables:
            del os.environ[name]

def host():
    for value in (1, True, 1.0, 0.0, -0.0):
        launch(value)
    launch(FLYDSL_COMPILE_OPT_LEVEL="3")
    launch(options={"enable-post-misched": False})
"""
PROGRAM = """
import build_farm, fly
from flydsl.compiler.backends.rocm import RocmBackend

def attempt(*arguments, **named):
    try:
        fly.launch(*arguments, **named)
    except build_farm.MissError as error:
        print(type(error).__name__, error)

build_farm.activate("demo")
fly.host()
attempt(FLYDSL_COMPILE_OPT_LEVEL="0")
attempt(FLYDSL_DEBUG_ENABLE_DEBUG_INFO="1")
attempt(options={"enable-misched": False})
print(build_farm.counts())

passes = RocmBackend.pipeline_fragments
RocmBackend.pipeline_fragments = lambda it, **hints: [p.replace("daz=false", "daz=true") for p in passes(it, **hints)]
attempt(1.0, FLYDSL_COMPILE_OPT_LEVEL="2")
"""


@pytest.mark.flydsl
def test_each_launch_gets_the_variant_of_its_constexprs_and_settings(project, rocm):
    project.write("fly.py", KERNELS)
    project.manifest('- {name: host, call: "fly:host"}', "gfx950")
    project.build()
    (shard,) = api.show("demo", store=project.store).shards
    built = {
        (repr(v.specialization.arguments[1].value), *v.specialization.knobs.values(), *v.specialization.options): v
        for v in shard.variants
    }
    order = [("1",), ("True",), ("1.0",), ("0.0",), ("-0.0",), ("1", "3"), ("1", "llvm_options")]
    assert sorted(built) == sorted(order) and len({built[key].built.digest for key in order[:5]}) == 5

    said = project.python(PROGRAM).stdout
    assert [launch["digest"] for launch in rocm.launches()[:7]] == [built[key].built.digest for key in order]
    assert "hits=7, inexact_hits=2, misses=1," in said
    assert "`llvm_options` is" in said and "StaleKernelError fly:put on gfx950 is stale" in said


@pytest.mark.flydsl
def test_a_recording_keeps_the_settings_and_a_miss_and_preflight_name_them(project, rocm):
    project.write("fly.py", KERNELS)
    signature, settings = {"x": "*fp32"}, {"FLYDSL_COMPILE_OPT_LEVEL": "1"}
    line = {"format": 2, "kernel": "fly:put", "target": "gfx950", "signature": signature, "config": {"VALUE": 1}}
    project.write("seen.jsonl", json.dumps(line | {"settings": settings}))
    project.manifest("- {name: seen, recording: seen.jsonl}", "gfx950")
    project.build()
    script = """
        import build_farm, fly
        fly.launch(FLYDSL_COMPILE_OPT_LEVEL="1")
        try:
            fly.launch(FLYDSL_COMPILE_OPT_LEVEL="3")
        except build_farm.MissError as error:
            print(error)
        """
    said = project.served(script, "--exact", "--miss-log", "missed.jsonl").stdout
    assert "the setting `FLYDSL_COMPILE_OPT_LEVEL` is 3, and was built as 1" in said and len(rocm.launches()) == 1
    missed = json.loads((project.folder / "missed.jsonl").read_text())
    assert missed.pop("seen")["shapes"] == {"VALUE": "1"}
    assert missed == line | {"settings": {"FLYDSL_COMPILE_OPT_LEVEL": "3"}}

    # FlyDSL 0.3 has no ktrace.
    other = "FLYDSL_COMPILE_LLVM_DIR" if version("flydsl").startswith("0.3") else "FLYDSL_KTRACE_ENABLE"
    findings = project.json("preflight", "demo", env={other: "1"}, expect=1)["findings"]
    (finding,) = (item for item in findings if item["status"] != "ok")
    assert finding["subject"] == "fly:put" and "would miss" in finding["detail"] and other in finding["detail"]


def test_a_trace_takes_no_two_values_for_one(project):
    project.python("""
        import dataclasses
        from build_farm.toolchains.flydsl.captures import state_of

        class Size(int): ...

        Tile = dataclasses.make_dataclass("Tile", ["size"], slots=True, namespace={"__module__": __name__})
        tile, states = Tile(0), {state_of(Size(1)), state_of(Size(2))}
        for tile.size in (1, True, 1.0, 0.0, -0.0):
            states.add(state_of(tile))
        assert len(states) == 7 and state_of(Tile(1)) in states
        """)
