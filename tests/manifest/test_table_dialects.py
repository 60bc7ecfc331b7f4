"""Each library's layout of tuned tables, read as its host code reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from build_farm import api
from build_farm.manifest.fields import Fields
from build_farm.manifest.reader import read_manifests
from build_farm.manifest.tables.file_names import File
from build_farm.manifest.tables.json_table import read_buckets
from build_farm.manifest.tables.sources import Source
from build_farm.model.manifest import row_shapes
from build_farm.model.shapes import shown_shapes
from tests.support.project import SCALE

MI300X = "E=8,N=512,device_name=AMD_Instinct_MI300X"


def write(project, name, buckets):
    """Write a table in which a number stands for a config with that BLOCK."""

    def expanded(value):
        if isinstance(value, dict):
            return {key: expanded(item) for key, item in value.items()}
        return {"BLOCK": value} if isinstance(value, int) else value

    project.write(f"t/{name}.json", json.dumps(expanded(buckets), indent=1))


def manifest(project, keys="", targets="gfx942", top=""):
    entry = f'- {{name: k, kernel: "ops:scale", signature: {{x: "*fp32:small", n: i32}}, tables: {{files: t, {keys}}}}}'
    return project.manifest(entry, targets=targets, top=top)


def read(project, *arguments, **options):
    """Each row's BLOCK, or its whole config, with its target and shape; then the problems and warnings."""
    (parsed,), problems = read_manifests([manifest(project, *arguments, **options)])
    rows = []
    for row in (row for entry in parsed.entries for row in entry.configs):
        config = {name: setting.value for name, setting in row.settings.items()}
        (shape,) = shown_shapes(row_shapes([row.table])) or [{}]
        rows.append((config["BLOCK"] if list(config) == ["BLOCK"] else config, row.table.target, shape))
    return rows, "\n".join(map(str, (*problems, *parsed.warnings)))


def blocks(project, *arguments, **options):
    rows, said = read(project, *arguments, **options)
    assert not said
    return sorted(block for block, *_ in rows)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8, unique=True))
def test_the_nearest_batch_size_wins_and_the_first_in_the_file_breaks_a_tie(tmp_path_factory, sizes):
    file = File(tmp_path_factory.getbasetemp() / "t.json", "t.json")
    text = json.dumps({size: {"BLOCK": size} for size in sizes})
    records = read_buckets(text, file, [None], Source(()), Fields([], file.path.parent, None))
    for m in range(1, 45):
        nearest = sorted(sizes, key=lambda size: abs(size - m))[0]
        assert [record.config["BLOCK"].value for record in records if m in record.row.m] == [nearest]


@pytest.mark.triton
def test_a_vllm_table_gives_variants_with_their_batch_sizes(project):
    project.kernels(SCALE)
    write(project, MI300X, {"triton_version": "3.5.0", "1": 16, "24": 32})
    plan = api.plan(manifest(project))
    assert [(v.config["BLOCK"], v.origin.shapes, v.origin.rows) for v in plan.variants] == [
        (16, ({"M": "1..12", "E": 8, "N": 512},), (f"t/{MI300X}.json, M=1",)),
        (32, ({"M": "13..", "E": 8, "N": 512},), (f"t/{MI300X}.json, M=24",)),
    ]
    assert not plan.warnings


def test_a_null_row_takes_its_batch_sizes_and_builds_nothing(project):
    write(project, "N=8,device_name=NVIDIA_H200", {"8": None, "16": 1, "17": None})
    assert read(project, targets="sm_90") == ([(1, "sm_90", {"M": "13..16", "N": 8})], "")


def test_the_target_comes_from_the_device_name(project):
    devices = ["NVIDIA_H20-3e_down", "NVIDIA_L40S", "AMD_Instinct_MI325_OAM", "NVIDIA_RTX_PRO_5000_72GB_Blackwell"]
    for n, device in enumerate([*devices, "AMD_Instinct_MI455X", "Intel(R)_Arc(TM)_Pro_B60_Graphics"]):
        write(project, f"N=8,device_name={device}", {"1": n})
    write(project, "lora_shrink,K=8,device=NVIDIA_B200", {"1": 6})
    rows, said = read(project, targets="sm_90, sm_89, gfx942, sm_120, gfx1250-strict, sm_100")
    expected = {0: "sm_90", 1: "sm_89", 2: "gfx942", 3: "sm_120", 4: "gfx1250-strict", 6: "sm_100"}
    assert ({block: target for block, target, _ in rows}, said) == (expected, "")


def test_an_unknown_device_is_named_and_can_be_given_a_target(project):
    write(project, MI300X, {"1": 1})
    write(project, "N=1,device_name=AMD_Radeon_Graphics", {"1": 2})
    write(project, "N=2,device_name=AMD_Radeon_Graphics", {"1": 3})
    rows, said = read(project)
    assert len(rows) == said.count("the tables for `AMD_Radeon_Graphics` are not built") == 1
    assert blocks(project, "where: {device_name: AMD_Instinct_MI300X}") == [1]
    assert blocks(project, top="define_targets: {gfx942: {device_name: AMD Radeon Graphics}}\n") == [1, 2, 3]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("dtype: null", [1, 4, 5]),
        ("dtype: fp8_w8a8, down: false", [2]),
        ("block_shape: [128, 64]", [2, 3]),
        ("down: true", [3]),
        ("per_channel_quant: true, bucket: fc2", [5]),
    ],
)
def test_where_picks_by_the_parts_of_the_file_name(project, where, expected):
    write(project, MI300X, {"1": 1})
    write(project, f"{MI300X},dtype=fp8_w8a8,block_shape=[128,64]", {"1": 2})
    write(project, f"{MI300X},dtype=fp8_w8a8,block_shape=[128, 64]_down", {"1": 3})
    write(project, f"{MI300X},per_channel_quant=True", {"1": {"fc1": 4, "fc2": 5}})
    assert blocks(project, f"where: {{{where}}}") == expected


@pytest.mark.parametrize("name", ["gfx942-GEMM-AFP4WFP4_PRESHUFFLED-N=8", "gfx942/gemm_afp4wfp4_preshuffled/DEFAULT"])
def test_a_kernel_whose_host_passes_its_own_bounds_gets_those(project, name):
    write(project, name, {"M_LEQ_31": 1, "M_LEQ_32": 2})
    assert [shape["M"] for *_, shape in read(project)[0]] == ["1..31", 32]


def test_a_convolution_table_keeps_its_exact_shapes_and_has_larger_bounds(project):
    write(project, "gfx942-CONV-1X1", {"shapes": {"N=1,C=8,ph=0": 1, "N=1, C=9": 2}, "M_LEQ_65536": 3, "any": 4})
    rows, said = read(project)
    assert [(block, shape) for block, _, shape in rows] == [
        (1, {"N": 1, "C": 8, "ph": 0}),
        (3, {"M": "1..65536"}),
        (4, {"M": "65537.."}),
    ]
    assert "N=1, C=9 can never be chosen, and is not built: its shape is invalid" in said


def test_in_an_mhc_table_the_largest_threshold_not_above_the_size_wins(project):
    write(project, "gfx942-MHC_FUSED_X", {"M_LEQ_24": 1, "M_LEQ_64": 2, "any": 3})
    write(project, "gfx942-MHC_FUSED_X-C=128", {"M_LEQ_1": 4})
    write(project, "gfx950-MHC_FUSED_X", {"any": 5})
    write(project, "gfx950-MHC_FUSED_X-C=512", {"any": 6})
    rows, said = read(project, targets="gfx942, gfx950")
    assert not said
    assert sorted(rows, key=lambda row: row[:2]) == [
        (1, "gfx942", {"M": "24..63", "C": "1..127"}),
        (2, "gfx942", {"M": "64..", "C": "1..127"}),
        (3, "gfx942", {"M": "1..23", "C": "1..127"}),
        (4, "gfx942", {"M": "1..", "C": "128.."}),
        (4, "gfx950", {"M": "1..", "C": "128..511"}),
        (5, "gfx950", {"M": "1..", "C": "1..127"}),
        (6, "gfx950", {"M": "1..", "C": "512.."}),
    ]
    assert blocks(project, "where: {C: 300}") == [4]


@pytest.mark.parametrize(
    ("name", "buckets", "shapes"),
    [
        ("gfx942-MHC_POST", {"C_512": 2, "default": 1}, [{"C": "1..511"}, {"C": "512.."}]),
        (
            "gfx942-MOE-X",
            {"small_M": 1, "medium_M": 2, "large_M": 3},
            [{"M": "1..255"}, {"M": "256..1023"}, {"M": "1024.."}],
        ),
    ],
)
def test_names_that_stand_for_sizes_cover_those_sizes(project, name, buckets, shapes):
    write(project, name, buckets)
    rows, said = read(project)
    assert ([shape for *_, shape in sorted(rows, key=lambda row: row[0])], said) == (shapes, "")


def test_named_buckets_are_all_built_unless_where_picks_some(project):
    write(project, "gfx942-MHA", {"fwd": {"default": 1, "pe": 2}, "bwd": {"default": 3}, "_note": "text"})
    assert blocks(project) == [1, 2, 3]
    assert blocks(project, "where: {bucket: fwd}") == [1, 2]
    assert blocks(project, "where: {bucket: [bwd/default, pe]}") == [2, 3]


@pytest.mark.parametrize(
    ("name", "buckets"),
    [
        ("modules", {"first": 1}),
        (MI300X, {"meta": {"date": "today"}, "configs": {"1": 1}}),
        (MI300X, {"8": {"1": {"16": 1}}}),
    ],
)
def test_an_unknown_layout_is_refused_by_name(project, name, buckets):
    write(project, name, buckets)
    rows, said = read(project)
    assert not rows and f"{name}.json:1  unsupported table layout, with the keys {next(iter(buckets))}" in said


def test_dialect_overrides_detection(project):
    write(project, "modules", {"first": 1})
    assert blocks(project, "dialect: aiter-named") == [1]
    assert "did you mean `vllm`?" in read(project, "dialect: vlm")[1]


@pytest.mark.parametrize(
    ("header", "row", "shape"),
    [
        ("M,bpreshuffle", "4,True", {"M": 4}),
        (
            "H,Hg,BT,T_flat,use_h0,store_fs,duration",
            "8,4,64,99,True,False,1.5",
            {"H": 8, "Hg": 4, "BT": 64, "T_flat": 99},
        ),
        ("sq,num_k_heads,head_v_dim,state_dtype", "1,2,3,fp32", {"sq": 1, "num_k_heads": 2, "head_v_dim": 3}),
    ],
)
def test_the_columns_that_a_row_is_looked_up_by_are_not_its_config(project, header, row, shape):
    project.write("t/t.csv", f"{header},BLOCK\n{row},7\n")
    assert read(project) == ([(7, None, shape)], "")


def test_a_column_of_another_dialect_stays_a_constexpr(project):
    project.write("t/t.csv", "M,BT,H\n1,64,8\n")
    assert read(project) == ([({"BT": 64, "H": 8}, None, {"M": 1})], "")


def test_a_fused_moe_row_takes_its_target_from_cu_num_and_may_be_skipped(project):
    rows = "304,1,2,3,0,1,\n256,1,2,3,0,2,\n256,1,2,3,0,3,flydsl_fallback\n"
    project.write("t/t.csv", "cu_num,token,model_dim,inter_dim,doweight_stage1,BLOCK,_tag\n" + rows)
    rows, said = read(project, targets="gfx942, gfx950")
    assert ([row[:2] for row in rows], said) == ([(1, "gfx942"), (2, "gfx950")], "")
