import re
import shutil
import tarfile
from importlib.metadata import version

import pytest
import yaml
from msgspec.structs import replace

import build_farm
from build_farm import api
from build_farm.builder.runner import run_locally
from build_farm.builder.verification.reproduction import draw
from build_farm.model.encoding import digest_of
from build_farm.workers.pool import Pool
from tests.support.project import READS_A_FILE, REPOSITORY, SCALE

pytestmark = pytest.mark.triton


def reproduce(project, **options):
    return api.reproduce(project.folder / "demo.yaml", store=project.store, jobs=1, **options)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_sample_is_reproduced_and_the_store_is_left_alone(built):
    before = files_in(built.store)
    report = built.json("reproduce", "demo.yaml", "--sample", 3)
    assert (report["ok"], report["total"], report["releases"]) == (True, 4, built.report["releases"])
    stored = built.json("show", "demo")["variants"]
    drawn = [(stored[at]["digest"], "same") for at in draw(4, 3, report["seed"])]
    assert [(item["compiled"], item["status"]) for item in report["variants"]] == drawn
    assert files_in(built.store) == before


def test_a_seed_decides_the_sample():
    assert draw(1000, 5, 1) == draw(1000, 5, 1) != draw(1000, 5, 2)
    assert draw(3, None, None) == draw(3, 9, 1) == [0, 1, 2]


def build_with_a_faulty_compiler(project, monkeypatch):
    """Every code object gets a byte too many, and goes into the cache and the release like that."""

    def run(pool, limits, tasks, store):
        def corrupt(index, result):
            if code := result.code and result.code + b"\0":
                result = replace(result, code=code, outcome=replace(result.outcome, digest=digest_of(code)))
            return store(index, result)

        return run_locally(pool, limits, tasks, corrupt)

    monkeypatch.setattr("build_farm.builder.runner.run_locally", run)
    assert api.build(project.folder / "demo.yaml", store=project.store).releases


def test_a_wrong_binary_is_told_from_an_edit_a_failure_and_a_variant_that_is_gone(project, monkeypatch):
    project.kernels(READS_A_FILE + SCALE)
    project.write("limit.txt", "8")
    project.manifest("""
        - name: fill
          kernel: ops:fill
          signature: {x: "*fp32:small"}
          matrix: {N: [1, 3, 8, 9]}
          fallbacks: {N: 2}
        - {name: scale, kernel: "ops:scale", signature: {x: "*fp32:small", n: i32}, configs: {BLOCK: 64}}
        """)
    build_with_a_faulty_compiler(project, monkeypatch)
    project.write("limit.txt", "7")
    project.edit("demo.yaml", "3, ", "")
    project.edit("ops.py", "* 2", "* 3")
    said = project.run("reproduce", "demo.yaml", "--sample", 9, "--seed", 7, expect=1).stdout
    verdicts = re.findall(r"(?m)^(\w+): .*\n.*\n  config  (.*)\n  why     (\S+ \S+ \S+)", said)
    assert {config: (status, why) for status, config, why in verdicts} == {
        "N=1": ("different", "the IR differs,"),
        "N=2": ("different", "only the bytes"),
        "N=3": ("missing", "the manifest no"),
        "N=8": ("failed", "source: N is"),
        "BLOCK=64": ("different", "the source of"),
    }
    assert said.endswith("5 of 5 variants, drawn with --seed 7: 0 the same, 3 different, 1 failed, 1 missing\n")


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
def test_a_release_of_format_1_is_reproduced(project):
    shutil.copytree(REPOSITORY / "tests/store/format_1", project.folder, dirs_exist_ok=True)
    with tarfile.open(project.folder / "store.tar.gz") as archive:
        archive.extractall(project.store, filter="data")
    manifest, kept = yaml.safe_load((project.folder / "frozen.yaml").read_text()), {"picky", "assembly"}
    manifest["kernels"] = [entry for entry in manifest["kernels"] if entry["name"] in kept]
    del manifest["ops"]
    project.write("demo.yaml", yaml.safe_dump(manifest))
    ref = "frozen:triton-" + version("triton").rpartition(".")[0]
    result = reproduce(project, against=ref, targets=["gfx942"])
    assert {item.name for item in result.variants if item.status == "same"} == kept
    assert {item.status for item in result.variants if item.name not in kept} == {"missing"}
