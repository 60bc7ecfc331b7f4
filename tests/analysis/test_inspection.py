"""Telling apart the variants of one entry that have the same config."""

import pytest
from msgspec.structs import replace

from build_farm import UsageError, api
from build_farm.analysis.inspection import select
from build_farm.analysis.pairing import members_of
from build_farm.model.arguments import Constant
from build_farm.model.errors import Position
from build_farm.model.results import Plan, PlannedVariant
from build_farm.report.text import contents_lines, plan_lines
from tests.support import synthetic


@pytest.fixture
def contents(tmp_path):
    """One entry: a kernel whose BLOCK=0 is built for three values of `x`, and another kernel with that config."""
    synthetic.release(tmp_path, targets=["gfx942"], kernels=1, variants=5)
    contents = api.show("demo", store=tmp_path)
    (shard,) = contents.shards

    def variant(at, x, block):
        (origin,) = shard.variants[at].origins
        specialization = replace(shard.variants[at].specialization, arguments=(x, Constant(block)))
        origins = (replace(origin, config={"BLOCK": block}),)
        return replace(shard.variants[at], specialization=specialization, origins=origins)

    first = (variant(0, "i32", 0), variant(1, "i32:16", 0), variant(2, Constant(1), 0), variant(3, "i32", 1))
    other = replace(shard, kernel=replace(shard.kernel, name="other"), variants=(variant(4, "i32", 0),))
    return replace(contents, shards=(replace(shard, variants=first), other))


LABELS = ["0  [k0 x=i32]", "0  [k0 x=i32:16]", "0  [k0 x=1]", "1", "0  [other]"]


def test_show_adds_only_what_differs_to_rows_with_the_same_config(contents):
    assert [line.partition("BLOCK=")[2] for line in contents_lines(contents) if "BLOCK=" in line] == LABELS


def test_so_does_plan(contents):
    at = Position("demo.yaml", 1)
    variants = [
        PlannedVariant("", "demo", at, m.target, m.kernel, m.specialization, m.origin) for m in members_of(contents)
    ]
    lines = plan_lines(Plan(tuple(variants), warnings=(), shares=(), cores=1, traced=0))
    assert [line.partition("BLOCK=")[2] for line in lines if "BLOCK=" in line] == LABELS


def test_so_does_the_list_of_an_entrys_code_objects(contents):
    with pytest.raises(UsageError) as raised:
        select(contents, "k0", None)
    assert [line.partition("BLOCK=")[2] for line in str(raised.value).splitlines()[1:]] == LABELS
