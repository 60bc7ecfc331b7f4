"""What every toolchain must do. A newly registered one fails here until it has an entry in SAMPLES."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from build_farm import api
from build_farm.builder.options import JobLimits
from build_farm.builder.runner import Slot
from build_farm.model.errors import UsageError
from build_farm.model.targets import TARGETS
from build_farm.model.variants import Specialization
from build_farm.toolchains.base import Job
from build_farm.toolchains.registry import TOOLCHAINS, toolchain_named
from build_farm.workers.pool import Pool
from build_farm.workers.protocol import Site
from tests.support import synthetic
from tests.support.assembly import assemble
from tests.support.project import Project, statuses

# Each module has a kernel, and a host function that launches two closures of one function.
TRITON = """
import triton
import triton.language as tl

@triton.jit
def fill(x):
    tl.static_assert(VALUE > 0, "not positive")
    tl.store(x, VALUE)

def make(*values):
    value = tl.constexpr(values[0])

    @triton.jit
    def closure(x):
        tl.static_assert(value > 0, "not positive")
        tl.store(x, value)

    return closure

def host(x):
    for value in (7, VALUE.value):
        make(value)[(1,)](x)

VALUE = tl.constexpr(%d)
"""
FLYDSL = """
import flydsl.compiler as flyc
import flydsl.expr as fx

@flyc.kernel
def store(x: fx.Tensor, value: fx.Constexpr[int]):
    assert value > 0, "not positive"
    x[0] = fx.Float32(value)

@flyc.jit
def fill(x: fx.Tensor):
    store(x, VALUE).launch(grid=(1, 1, 1), block=(64, 1, 1))

def make(*values):
    @flyc.jit
    def closure(x: fx.Tensor):
        store(x, values[0]).launch(grid=(1, 1, 1), block=(64, 1, 1))

    return closure

def host(x):
    for value in (7, VALUE):
        make(value)(x)

VALUE = %d
"""
CPP = """
namespace {
template <int N> __global__ void fill(int *x) {
  static_assert(N > 0, "not positive");
  printf("%%s", __FILE__);
  *x = N;
}
}
constexpr int VALUE = %d;
"""
HOST = """
import os, pathlib, subprocess

def build():
    source = pathlib.Path(os.environ["OPS_DIR"], "fill.c")
    source.write_text('enum { VALUE = %d }; _Static_assert(VALUE, "not positive"); int value = VALUE;')
    subprocess.run(["cc", "-shared", source, "-o", source.with_suffix(".so")], check=True)
"""


class Sample(NamedTuple):
    entry: str
    # Writes a version of the sources. Versions 1 and 2 give different code, and version 0 fails with `message`.
    write: Callable[[Project, int], object]
    message: str
    target: str = "gfx942"


SAMPLES = {
    "triton": Sample(
        '- {name: sample, kernel: "ops:fill", signature: {x: "*fp32:16:small"}}',
        lambda project, version: project.write("ops.py", TRITON % version),
        "not positive",
    ),
    "flydsl": Sample(
        '- {name: sample, kernel: "ops:fill", signature: {x: "tensor<fp32[?]>"}}',
        lambda project, version: project.write("ops.py", FLYDSL % version),
        "not positive",
    ),
    **{
        name: Sample(
            '- {name: sample, source: fill.cu, function: "fill<VALUE>"}',
            lambda project, version: project.write("fill.cu", CPP % version),
            "not positive",
            target,
        )
        for name, target in (("clang", "gfx942"), ("nvrtc", "sm_90"))
    },
    "host": Sample(
        '- {name: sample, call: "ops:build", capture: {OPS_DIR: "*.so"}}',
        lambda project, version: project.write("ops.py", HOST % version),
        "not positive",
    ),
    "prebuilt": Sample(
        "- {name: sample, objects: fill.co}",
        lambda project, version: assemble(project.folder / "fill.co", "gfx942", "fill", lds=version * 512 or 65540),
        "LDS: needs 65,540 bytes",
    ),
}
COMPILERS = sorted({"torch", *(package for spec in TOOLCHAINS.values() for package in spec.packages)})


def marked(names):
    return [pytest.param(n, marks=[getattr(pytest.mark, n)] if n in ("triton", "flydsl") else []) for n in names]


def new_project(folder, name, version=1):
    project = Project(folder)
    project.manifest(SAMPLES[name].entry, SAMPLES[name].target)
    SAMPLES[name].write(project, version)
    return project


def only_variant(project):
    (shard,) = api.show("demo", store=project.store).shards
    (variant,) = shard.variants
    return shard.kernel, variant.built


@pytest.fixture(scope="module", params=marked(name for name, spec in TOOLCHAINS.items() if spec.entry_kinds))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def _built_sample(name, tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp(name), name)
    project.report = project.build()
    return project


@pytest.fixture
def sample(_built_sample, project):
    return project.copied_from(_built_sample)


def test_the_registry_and_the_installation_import_no_compiler_and_the_installation_is_stable(name, project):
    script = f"""
        import sys
        from build_farm.toolchains.registry import toolchain_named
        print(toolchain_named("{name}").installation({{}}))
        assert not sys.modules.keys() & {COMPILERS}
    """
    installation = toolchain_named(name).installation({})
    assert (installation.toolchain.name, project.python(script).stdout) == (name, f"{installation}\n")


def test_its_entry_has_no_other_owner(name, sample):
    script = """
        from build_farm.manifest.reader import read_manifests
        from build_farm.toolchains.common.imports import import_module
        from build_farm.workers.compilers import Compilers
        from build_farm.workers.protocol import site_for

        (manifest,), _ = read_manifests(["demo.yaml"])
        (entry,) = manifest.entries
        compilers = Compilers(site_for(manifest, entry, entry.targets[0]))
        if entry.module:
            import_module(entry.module)
        print(*(name for name, compiler in compilers.by_name.items() if compiler.owns(entry)))
    """
    assert sample.python(script, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout.split() == [name]


@pytest.mark.slow
def test_another_folder_gives_the_same_code_and_ir(name, sample, tmp_path):
    other = new_project(tmp_path / "somewhere/else", name)
    report = other.build(env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    kernel, built = only_variant(other)
    assert (statuses(report), kernel.toolchain) == ({"sample": "built"}, name)
    assert built.ir_digest and built == only_variant(sample)[1]
    assert report["releases"] == sample.report["releases"]


def test_a_second_build_is_cached_and_an_edit_is_rebuilt(name, sample):
    _, before = only_variant(sample)
    assert statuses(sample.build()) == {"sample": "cached"}
    SAMPLES[name].write(sample, 2)
    assert statuses(sample.build()) == {"sample": "built"}
    _, after = only_variant(sample)
    assert before.digest != after.digest and before.ir_digest != after.ir_digest


def test_a_failure_is_a_result_with_a_message(name, project):
    report = new_project(project.folder, name, version=0).build(expect=1)
    (variant,) = report["variants"]
    assert (variant["status"], report["releases"]) == ("failed", {})
    assert SAMPLES[name].message in variant["failure"]["message"]


@pytest.mark.parametrize("traced", marked(name for name, spec in TOOLCHAINS.items() if "call" in spec.entry_kinds))
@pytest.mark.slow
def test_the_printed_command_rebuilds_a_traced_closure_after_its_fix(traced, project):
    SAMPLES[traced].write(project, 0)
    project.manifest('- {name: host, call: "ops:host", args: ["fp32[64]"]}')
    built, failed = sorted(project.build(expect=1)["variants"], key=lambda variant: variant["status"])
    assert (built["status"], failed["status"]) == ("built", "failed") and built["id"] != failed["id"]

    SAMPLES[traced].write(project, 1)
    (fixed,) = project.json(*shlex.split(failed["failure"]["rebuild"])[1:])["variants"]
    assert (fixed["id"], fixed["status"]) == (failed["id"], "built")
    assert fixed["digest"] != built["digest"]


def test_an_unknown_toolchain_is_an_error_by_name_and_in_a_job(tmp_path):
    with pytest.raises(UsageError, match="unknown toolchain `tilelang`"):
        toolchain_named("tilelang")
    site = Site((), str(tmp_path), (), TARGETS["gfx942"], ("prebuilt",))
    with Pool(1) as pool, pytest.raises(UsageError, match="unknown toolchain `tilelang`"):
        Slot(pool, JobLimits(60, 2**30)).run(site, Job("tilelang", "ops:fill", "", Specialization(())))


def test_preflight_reports_a_stored_kernel_of_an_unknown_toolchain(project, hip, monkeypatch):
    kernel = synthetic.Kernel
    monkeypatch.setattr(synthetic, "Kernel", lambda *fields: replace(kernel(*fields), toolchain="tilelang"))
    synthetic.release(project.store, targets=["gfx942"], kernels=1, variants=0)
    (finding,) = (item for item in api.preflight("demo", store=project.store) if item.subject == "tilelang")
    assert finding.status == "mismatch" and "unknown toolchain" in finding.detail


def test_a_manifest_of_prebuilt_objects_starts_no_compiler(project, tmp_path):
    new_project(project.folder, "prebuilt")
    for package in COMPILERS:
        project.write(f"../broken/{package}/__init__.py", f"open('{tmp_path}/imported', 'w'); raise ImportError")
    assert statuses(project.build(env={"PYTHONPATH": str(tmp_path / "broken")})) == {"sample": "built"}
    assert not (tmp_path / "imported").exists()


@pytest.mark.triton
def test_an_error_in_the_front_end_keeps_its_type(project):
    project.kernels("""
        @triton.constexpr_function
        def width(dtype):
            return {}[dtype]

        @triton.jit
        def fill(x):
            tl.store(x, width(tl.float16))
    """)
    project.manifest(SAMPLES["triton"].entry)
    (variant,) = project.build(expect=1)["variants"]
    assert variant["failure"]["message"].startswith("KeyError: triton.language.float16")
