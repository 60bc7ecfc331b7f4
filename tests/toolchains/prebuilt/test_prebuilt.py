import hashlib
import shutil
import struct

import pytest

import build_farm
from build_farm import api
from build_farm.model.errors import (
    AmbiguousVariantError,
    ArgumentError,
    ManifestError,
    NoVariantError,
    WrongDeviceError,
)
from tests.support.assembly import assemble
from tests.support.project import Project

ENTRIES = """
- {name: asm, objects: hsa, targets: gfx942}
- {name: cubin, objects: "*.cubin", targets: sm_90, dynamic_lds_bytes: 60000}
"""


@pytest.fixture(scope="module")
def _shelf(_built_once, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("prebuilt"))
    assemble(project.folder / "hsa/a/copy.co", "gfx942", "copy")
    assemble(project.folder / "hsa/b/copy.hsaco", "gfx942", "copy", lds=1024)
    assemble(project.folder / "hsa/other.co", "gfx950", "other")
    assemble(project.folder / "large.co", "gfx942", "large", lds=65540)
    exported = tmp_path_factory.mktemp("exported")
    api.export("demo", exported, store=_built_once.store)
    shutil.copy(min(exported.glob("*.cubin")), project.folder / "scale.cubin")
    project.manifest(ENTRIES)
    project.report = project.build()
    return project


@pytest.fixture
def shelf(_shelf, project):
    return project.copied_from(_shelf)


def test_files_are_stored_byte_for_byte_under_the_target_that_their_header_names(shelf):
    found = {v["config"]["file"]: (v["target"], v["digest"]) for v in shelf.report["variants"]}
    assert found == {
        file: (target, "sha256:" + hashlib.sha256((shelf.folder / file).read_bytes()).hexdigest())
        for file, target in (("hsa/a/copy.co", "gfx942"), ("hsa/b/copy.hsaco", "gfx942"), ("scale.cubin", "sm_90"))
    }
    assert shelf.report["compiled"] == 0
    assert [item["cause"] for item in shelf.report["warnings"]] == [
        "gfx950 is not a target of asm, so 1 of its files are left out"
    ]
    assert api.verify("demo", store=shelf.store).damage == ()


def test_a_launch_follows_the_elfs_layout(shelf, hip):
    kernel = build_farm.open_release("demo", shelf.store).kernel("asm:copy", file="hsa/b/copy.hsaco")
    kernel[3, 2](0x1000, -5, 2, b"twelve bytes", stream=9)
    kernel[1](None, shape=bytes(12), gain=0.5, count=1.5, block=256, dynamic_lds_bytes=128)
    kernel[0](0, 0, 0, bytes(12))
    first, second = hip.launches()
    assert bytes.fromhex(first["arguments"]) == struct.pack("<Q8xi4xf8x12s", 0x1000, -5, 2, b"twelve bytes")
    assert (first["grid"], first["block"], first["stream"]) == ([3, 2, 1], [64, 2, 1], 9)
    assert first["digest"] == shelf.report["variants"][1]["digest"]
    assert bytes.fromhex(second["arguments"]) == struct.pack("<Q8xf4xf20x", 0, 1.5, 0.5)
    assert (second["block"], second["lds"]) == ([256, 1, 1], 128)


def test_a_cubin_launches_with_the_entrys_lds(shelf, cuda):
    build_farm.open_release("demo", shelf.store).kernel("cubin")[4](0x2000, 100, 0, 0)
    (launch,) = cuda.launches()
    assert (launch["grid"], launch["block"], launch["lds"], launch["first"]) == ([4, 1, 1], [128, 1, 1], 60000, 0x2000)


def test_a_wrong_name_or_argument_is_refused_before_the_driver_sees_it(shelf, hip):
    release = build_farm.open_release("demo", shelf.store)
    with pytest.raises(AmbiguousVariantError, match=r"file=, with one of hsa/a/copy\.co, hsa/b/copy\.hsaco"):
        release.kernel("asm:copy")
    with pytest.raises(NoVariantError, match="did you mean `copy`"):
        release.kernel("asm:cpy")
    kernel = release.kernel("asm", file="hsa/a/copy.co")
    for arguments, said in [
        ((0, 1, 1.0), r"lacks `shape`\. It takes \(out, count, gain, shape\)"),
        ((0, 2**32, 1.0, bytes(12)), "fits in 4 bytes, or that many bytes for `count`"),
        ((0.5, 1, 1.0, bytes(12)), "a tensor or an address for `out`"),
        ((0, 1, 1.0, bytes(11)), "for `shape`"),
    ]:
        with pytest.raises(ArgumentError, match=said):
            kernel[1](*arguments)
    assert not hip.launches()


def test_the_usual_checks_apply_and_a_changed_file_is_not_served_from_the_cache(shelf):
    shutil.copy(shelf.folder / "large.co", shelf.folder / "hsa/a/copy.co")
    shelf.manifest(ENTRIES + "- {name: wide, objects: hsa/b/copy.hsaco, block: [32, 32]}")
    large, unchanged, _, wide = shelf.build(expect=1)["variants"]
    # Its metadata claims no LDS at all.
    assert large["failure"]["message"] == "LDS: needs 65,540 bytes; gfx942 has 65,536"
    assert unchanged["status"] == "cached"
    assert "it allows 256 threads, and the launch has 1024" in wide["failure"]["message"]


def test_bad_files_and_keys_are_manifest_errors(shelf):
    (shelf.folder / "cut.co").write_bytes((shelf.folder / "large.co").read_bytes()[:900])
    shelf.write("pointer.co", "version https://git-lfs.example.invalid/spec/v1")
    shelf.manifest(
        """
        - {name: a, objects: [cut.co, pointer.co]}
        - {name: b, objects: larg.co}
        - {name: c, objects: hsa/other.co}
        - {name: d, objects: large.co, block: 0}
        """
    )
    assert [problem.partition(" |")[0][:60] for problem in shelf.problems()] == [
        "6: cut.co cannot be used: it is truncated",
        "6: pointer.co cannot be used: it is not a valid ELF file: Ma",
        "7: `larg.co` matches no .co, .hsaco or .cubin file",
        "8: the files are for gfx950, and the entry is for gfx942",
        "9: `block` must be a whole number, 1 or more",
    ]


def test_an_object_that_needs_another_mode_than_its_gpus_is_an_error_that_names_the_feature(project, hip):
    # The ABI version is 1 for version 3, which has a bit for each feature. Later ones have two.
    objects = {"unsupported": (4, 0), "any": (4, 0b0101), "usual": (3, 0b1110), "usual3": (1, 0b10)}
    objects |= {"paging": (2, 0b0111), "paging3": (1, 0b11), "bare": (4, 0b1001), "bare3": (1, 0)}
    for name, flags in objects.items():
        assemble(project.folder / f"hsa/{name}.co", "gfx942", name, flags=flags)

    def refused(targets="gfx942", top=""):
        project.manifest("- {name: asm, objects: hsa}", targets, top=top)
        with pytest.raises(ManifestError) as caught:
            api.plan([project.folder / "demo.yaml"])
        return {" ".join(problem.cause.removeprefix("hsa/").split()[:3]) for problem in caught.value.problems}

    bare = {"bare.co needs sramecc-,", "bare3.co needs sramecc-,"}
    on = {"paging.co needs xnack+,", "paging3.co needs xnack+,"}
    off = {"usual.co needs xnack-,", "usual3.co needs xnack-,", "bare3.co needs xnack-,"}
    assert refused() == bare | on
    assert refused('"gfx942:xnack+"') == bare | off
    assert refused('gfx942, "gfx942:xnack+"') == bare | on | off
    assert refused(top="define_targets: {gfx942: {xnack: 1}}\n") == bare | on | {"invalid `xnack`"}

    top = "define_targets: {gfx942: {xnack: true}}\n"
    project.manifest("- {name: asm, objects: [hsa/paging.co, hsa/any.co]}", top=top)
    project.build()
    release = build_farm.open_release("demo", project.store)
    release.kernel("asm:any")[1](0, 0, 0, bytes(12))
    with pytest.raises(WrongDeviceError, match=r"`paging` .* needs xnack\+, and GPU 0 runs with xnack-"):
        release.kernel("asm:paging")[1](0, 0, 0, bytes(12))
    assert len(hip.launches()) == 1
