import shutil
import tarfile
from importlib.metadata import version

import pytest
import yaml
from msgspec.structs import replace

import build_farm
from build_farm import api
from build_farm.builder import jobs
from build_farm.model.encoding import digest_of
from build_farm.workers.pool import Pool
from tests.support.project import REPOSITORY, SCALE, SCALE_ENTRY

pytestmark = pytest.mark.triton


def reproduce(project, **options):
    return api.reproduce(project.folder / "demo.yaml", store=project.store, jobs=1, **options)


def verdicts(result):
    return [(item.status, item.differs) for item in result.variants]


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_release_is_reproduced_on_every_target_and_the_store_is_left_alone(built):
    before = files_in(built.store)
    report = built.json("reproduce", "demo.yaml")
    assert (report["ok"], report["seed"], report["releases"]) == (True, None, built.report["releases"])
    expected = {(item["id"], item["digest"], "same") for item in built.report["variants"]}
    assert {(item["id"], item["compiled"], item["status"]) for item in report["variants"]} == expected
    assert files_in(built.store) == before


def test_a_sample_prints_the_seed_that_draws_it_again(built):
    built.edit("ops.py", "* 2", "* 3")
    first = reproduce(built, sample=1, targets=["gfx942"])
    assert first.total == 2 and verdicts(first) == [("different", "source")]
    said = built.run(
        "reproduce", "demo.yaml", "--sample", 1, "--seed", first.seed, "--target", "gfx942", expect=1
    ).stdout
    assert first.variants[0].id in said and "the source of the kernel" in said
    assert said.endswith(f"1 of 2 variants, drawn with --seed {first.seed}: 0 the same, 1 different\n")


def test_a_wrong_binary_in_the_cache_is_found(project, monkeypatch):
    def poisoned(self, pending):
        def runner(tasks, store):
            def corrupt(index, result):
                code = result.code + b"\0"
                return store(index, replace(result, code=code, outcome=replace(result.outcome, digest=digest_of(code))))

            return honest(tasks, corrupt)

        honest, self._runner = self._runner, runner
        run(self, pending)

    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY.replace("64, 128", "64"))
    run = jobs.Jobs._run
    with monkeypatch.context() as patches:
        patches.setattr(jobs.Jobs, "_run", poisoned)
        api.build(project.folder / "demo.yaml", store=project.store)
    assert verdicts(reproduce(project)) == [("different", "bytes")]


def test_other_ir_failures_and_variants_that_are_gone_are_told_apart(project):
    project.kernels("""
        @triton.constexpr_function
        def limit():
            with open("limit.txt") as file:
                return int(file.read())

        @triton.jit
        def fill(x, N: tl.constexpr):
            tl.static_assert(N <= limit(), "N is too large")
            tl.store(x, limit() if N == 1 else N)
        """)
    project.write("limit.txt", "8")
    project.manifest("""
        - name: fill
          kernel: ops:fill
          signature: {x: "*fp32:small"}
          matrix: {N: [1, 3, 8, 9]}
          fallbacks: {N: 2}
        """)
    project.build()
    project.write("limit.txt", "7")
    project.edit("demo.yaml", "3, ", "")
    result = {item.config["N"]: item for item in reproduce(project).variants}
    assert {n: (item.status, item.differs) for n, item in result.items()} == {
        1: ("different", "ir"),
        2: ("same", None),
        3: ("missing", None),
        8: ("failed", None),
    }
    assert "N is too large" in result[8].detail


def test_another_compiler_and_bad_options_are_errors(built, monkeypatch):
    for options, message in [({"sample": 0}, "--sample cannot be 0"), ({"targets": ["gfx950"]}, "gfx942, sm_90")]:
        with pytest.raises(build_farm.UsageError, match=message):
            reproduce(built, **options)
    real = Pool.installation

    def older(pool, env, name):
        installation = real(pool, env, name)
        return replace(installation, toolchain=replace(installation.toolchain, version="3.0.0"))

    monkeypatch.setattr(Pool, "installation", older)
    with pytest.raises(build_farm.UsageError, match=r"built with Triton 3.*this install has 3\.0\.0"):
        reproduce(built)


@pytest.mark.flydsl
@pytest.mark.skipif(not version("triton").startswith("3.9."), reason="built with Triton 3.9")
def test_a_release_of_format_1_is_reproduced(project):
    shutil.copytree(REPOSITORY / "tests/store/format_1", project.folder, dirs_exist_ok=True)
    with tarfile.open(project.folder / "store.tar.gz") as archive:
        archive.extractall(project.store, filter="data")
    manifest, kept = yaml.safe_load((project.folder / "frozen.yaml").read_text()), {"picky", "assembly"}
    manifest["kernels"] = [entry for entry in manifest["kernels"] if entry["name"] in kept]
    del manifest["ops"]
    project.write("demo.yaml", yaml.safe_dump(manifest))
    result = reproduce(project, against="frozen:triton-3.9", targets=["gfx942"])
    assert {item.name for item in result.variants if item.status == "same"} == kept
    assert {item.status for item in result.variants if item.name not in kept} == {"missing"}
