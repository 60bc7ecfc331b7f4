"""What build-farm e3debea stored in format 1 opens whole, and is served. Never write the files of format_1/ again."""

import gzip
import json
import shutil
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest

import build_farm
from build_farm import api
from tests.support import vendor_triton
from tests.support.tensors import Tensor

FROZEN = Path(__file__).with_name("format_1")
# The store holds one release for each pair of compilers that CI runs.
REF = "frozen:triton-" + version("triton").rpartition(".")[0]
needs_its_triton = pytest.mark.skipif(REF[-3:] not in ("3.6", "3.9"), reason="built with Triton 3.6 and 3.9")


@pytest.fixture
def frozen(project, monkeypatch):
    """The sources and their store, whose signatures are enforced."""
    shutil.copytree(FROZEN, project.folder, dirs_exist_ok=True)
    with tarfile.open(FROZEN / "store.tar.gz") as archive:
        archive.extractall(project.store, filter="data")
    monkeypatch.setenv("BUILD_FARM_TRUSTED_KEYS", str(FROZEN / "frozen.pub"))
    return project


def only_fields_of(old, new):
    """`new` without the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_fields_of(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_fields_of, old, new))
    return new


def launched(frozen, driver):
    """The entries of each launch so far, in order."""
    variants = frozen.json("show", REF)["variants"]
    return [{v["name"] for v in variants if v["digest"] == launch["digest"]} for launch in driver.launches()]


def test_a_signed_bundle_is_fetched_and_launched(tmp_path, hip):
    """It holds manifests/serving.yaml for gfx942."""
    fetched = api.fetch("serving:v1", FROZEN / "bundle.tar", store=tmp_path / "store", trust=FROZEN / "bundle.pub")
    found = api.verify(store=tmp_path / "store")
    assert (found.objects, found.damage) == (fetched.moved, ()) and fetched.moved > 10
    kernel = build_farm.open_release("serving:v1", tmp_path / "store").kernel("rms_norm", BLOCK=1024)
    kernel[(3,)](*(Tensor(dtype="bfloat16") for _ in range(3)), 1024, 1024, 1e-6)
    assert [launch["symbol"] for launch in hip.launches()] == ["rms_norm_kernel"]


def test_show_prints_every_field_as_it_did(frozen):
    before = json.loads(gzip.decompress((FROZEN / "show.json.gz").read_bytes()))
    assert only_fields_of(before, frozen.json("show", "frozen:triton-3.9")) == before


def test_a_release_keeps_its_digest_and_signature_through_push_bundle_and_fetch(frozen, tmp_path):
    ref = "frozen:triton-3.9"
    digest = api.show(ref, store=frozen.store).digest
    api.push(ref, tmp_path / "remote", store=frozen.store)
    api.bundle(ref, tmp_path / "one.tar", store=tmp_path / "remote")
    fetched = api.fetch(ref, tmp_path / "one.tar", store=tmp_path / "near", targets=["gfx942"])
    assert (fetched.release, fetched.lacking) == (digest, ("sm_90",)) and fetched.signed_by
    assert api.verify(store=tmp_path / "near").damage == ()


def test_gc_keeps_both_releases_whole(frozen):
    assert api.gc(store=frozen.store, older_than="0").releases == ()
    found = api.verify(store=frozen.store)
    assert (found.releases, found.damage) == (2, ())


def test_the_loader_launches_kernels_prebuilt_objects_and_ops(frozen, hip):
    import torch

    release = build_farm.open_release(REF if REF[-3:] == "3.6" else "frozen:triton-3.9", frozen.store)
    release.kernel("tabled", BLOCK=64)[1](Tensor(), 5)
    release.kernel("picky", BLOCK=128)[lambda _: (1,)](Tensor())
    release.kernel("assembly")[1](0, 1, 1.0, bytes(12))
    assert release.op("double")(torch.ones(17, 128)).shape == (17, 128)
    launches = [(launch["symbol"], launch["grid"][0]) for launch in hip.launches()]
    assert launches == [("scale", 1), ("picky", 1), ("copy", 1), ("double", 17)]
    with pytest.raises(build_farm.KnownFailureError, match="BLOCK is too large"):
        release.kernel("known")[1](Tensor())


@pytest.mark.triton
@needs_its_triton
def test_an_unmodified_program_is_served_and_an_edited_one_is_not(frozen, hip):
    command = ["run", REF, "--exact", "--", sys.executable, "program.py", "cpu"]
    frozen.run(*command, env={"CC": "/nowhere/cc"})
    assert launched(frozen, hip) == [{"tabled"}, {"tuned", "seen"}, {"picky"}, {"traced"}, {"seen"}]
    frozen.edit("frozen_ops.py", "GAIN = 3", "GAIN = 4")
    refused = frozen.start(*command).communicate()[1]
    assert "StaleKernelError" in refused


@pytest.mark.triton
@needs_its_triton
def test_it_is_served_by_the_same_triton_under_a_vendors_label(frozen, hip, tmp_path):
    env = {"PYTHONPATH": str(vendor_triton.install(tmp_path / "vendor", label="+rocm7.2"))}
    frozen.run("run", REF, "--exact", "--", sys.executable, "program.py", "cpu", env=env)
    assert len(launched(frozen, hip)) == 5


@pytest.mark.flydsl
@needs_its_triton
def test_flydsl_is_served_and_preflight_passes(frozen, rocm, monkeypatch):
    monkeypatch.setenv("STAND_IN_ARCH", "gfx942")
    frozen.served("import torch, frozen_fly\nfrozen_fly.add(torch.zeros(64), 0.5, 7, 2)", refs=[REF])
    assert launched(frozen, rocm) == [{"fly"}]
    assert frozen.json("preflight", REF, "--python-path", ".")["ok"]


@pytest.mark.triton
@needs_its_triton
def test_its_manifest_and_recording_build_the_same_code_beside_it(frozen, monkeypatch):
    monkeypatch.delenv("BUILD_FARM_TRUSTED_KEYS")
    frozen.run("build", "frozen.yaml", "--tag", "new")
    old, new = (frozen.json("show", ref)["variants"] for ref in (REF, "frozen:new"))
    assert {(v["name"], v["digest"]) for v in old} <= {(v["name"], v["digest"]) for v in new}
    diff = frozen.json("diff", REF, "frozen:new", "--fail-on-lost-coverage", "--fail-on-spills")
    assert (diff["violations"], diff["redefined"]) == ([], [])
    # Format 1 summarized a trace's shapes more coarsely, and its recordings had no general variants.
    changes = [change for change in diff["changes"] if (change["kind"], change["name"]) != ("added", "seen")]
    assert {cause["kind"] for change in changes for cause in change["causes"]} <= {"shapes"}
    assert api.verify(store=frozen.store).damage == ()
