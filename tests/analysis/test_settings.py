"""Variants that differ only in their compiler settings, in a diff and in the loader's selection."""

import pytest
from msgspec.structs import replace

from build_farm import api
from build_farm.analysis.diff import compare
from build_farm.model.arguments import Constant
from build_farm.model.errors import AmbiguousVariantError
from build_farm.runtime.facts import observe
from build_farm.runtime.selection import by_arguments, by_config, candidates_in
from tests.support import synthetic
from tests.support.tensors import Tensor

IEEE, TF32X3 = {"TRITON_F32_DEFAULT": "ieee"}, {"TRITON_F32_DEFAULT": "tf32x3"}


@pytest.fixture
def release(tmp_path):
    """Makes a release of one kernel, from each variant's settings, code, BLOCK and pointer type."""
    synthetic.release(tmp_path, targets=["gfx942"], kernels=1, variants=1)
    contents = api.show("demo", store=tmp_path)
    (shard,) = contents.shards

    def variant(knobs, code, block=64, pointer="*fp32:16"):
        (first,) = shard.variants
        asked = replace(first.specialization, arguments=(pointer, Constant(block)), knobs=knobs)
        return replace(first, specialization=asked, built=replace(first.built, digest=code))

    def make(*variants, format=2):
        kernel = replace(shard.kernel, source=f"identity {format}")
        shards = (replace(shard, kernel=kernel, variants=tuple(variant(*item) for item in variants)),)
        return replace(contents, root=replace(contents.root, format=format, identity=format), shards=shards)

    return make


def causes(old, new):
    return sorted((change.kind, *map(str, change.causes)) for change in compare(old, new).changes)


def test_a_diff_shows_a_change_of_settings_and_pairs_variants_by_them(release):
    both = release(({}, "a"), (IEEE, "b"))
    assert causes(both, release((IEEE, "b"), ({}, "a"))) == []
    assert causes(both, release(({}, "a"), (TF32X3, "b"))) == [
        ("changed", "settings: TRITON_F32_DEFAULT ieee -> tf32x3")
    ]
    assert causes(release((IEEE, "b")), both) == [("added", "settings: a variant with the defaults was added")]
    assert causes(both, release((IEEE, "c", 128), ({}, "d", 128))) == [("changed", "config: BLOCK 64 -> 128")] * 2


def test_a_diff_across_formats_claims_no_change_that_it_cannot_know(release):
    old = release(({}, "b"), format=1)
    assert causes(old, release((IEEE, "b"))) == []
    assert [change[0] for change in causes(old, release(({}, "a"), (IEEE, "b")))] == ["added"]
    ((_, cause),) = causes(old, release(({}, "c")))
    assert cause.startswith("toolchain: ") and cause.endswith("their sources cannot be compared")


def test_the_loader_never_chooses_between_settings(release):
    def chosen(*variants, **config):
        candidates = by_config(candidates_in(release(*variants).shards[0], "k0"), config, "k0")
        return candidates[by_arguments(candidates, [observe(Tensor())], "k0")].variant.built.digest

    for other in ((IEEE, "b"), (IEEE, "b", 64, "*fp32")):
        with pytest.raises(AmbiguousVariantError, match=r"TRITON_F32_DEFAULT \('ieee', None\)"):
            chosen(({}, "a"), other)
        assert chosen(({}, "a"), other, TRITON_F32_DEFAULT="ieee") == "b"
        assert chosen(({}, "a"), other, TRITON_F32_DEFAULT=None) == "a"
    assert chosen(({}, "a", 64, "*fp16"), (IEEE, "b")) == "b"
