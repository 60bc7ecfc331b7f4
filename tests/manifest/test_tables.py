"""Tuned tables as a source of configs."""

import json
import shlex
import shutil

import pytest

from build_farm import ManifestError, api
from build_farm.manifest.reader import read_manifests
from build_farm.model.manifest import row_shapes
from build_farm.model.shapes import shown_shapes
from tests.support.project import SCALE, Project

CSV = "gfx,cu_num,M,N,BLOCK,EVEN,EPS,us\ngfx942,304,16,2048,128,true,0.5,7.25\ngfx950,256,32,2048,64,false,1,9.5\n"


def manifest(project, tables, more="", targets="gfx942, gfx950"):
    entry = f'- name: scale\n  kernel: ops:scale\n  signature: {{x: "*fp32:16:small", n: i32}}\n  tables: {tables}\n'
    project.kernels(SCALE)
    return project.manifest(entry + (f"  {more}\n" if more else ""), targets=targets)


def table(project, name, **buckets):
    configs = {key: {"BLOCK": value} if isinstance(value, int) else value for key, value in buckets.items()}
    project.write(name, json.dumps(configs, indent=1))


def read(project, *arguments, **options):
    """Each row as (target, label, config), then the problems, then the warnings."""
    (parsed,), problems = read_manifests([manifest(project, *arguments, **options)])
    rows = [
        (row.table.target, row.table.label, {name: setting.value for name, setting in row.settings.items()})
        for entry in parsed.entries
        for row in entry.configs
        if row.table
    ]
    return rows, "\n".join(map(str, problems)), "\n".join(map(str, parsed.warnings))


def test_the_arch_comes_from_the_name_the_folder_or_a_column(project):
    table(project, "t/gemm/gfx942-GEMM.json", any=1)
    table(project, "t/gfx950/triton/gemm/DEFAULT.json", any=2)
    table(project, "t/gfx1250/triton/gemm/DEFAULT.json", any=3)
    table(project, "t/plain.json", any=4)
    project.write("t/rows.csv", "gfx,M,BLOCK\nGFX950,1,5\ngfx90a,1,6\n")
    rows, problems, warnings = read(project, "t")
    assert [(target, c["BLOCK"]) for target, _, c in rows] == [("gfx942", 1), ("gfx950", 2), (None, 4), ("gfx950", 5)]
    assert not problems + warnings


def test_rename_ignore_and_where(project):
    project.write("t.csv", "M,libtype,tile,us\n1,triton,64,2\n2,asm,32,1\n3,,16,1\n")
    rows, problems, _ = read(
        project, "{files: t.csv, rename: {tile: BLOCK}, ignore: libtype, where: {libtype: triton}}"
    )
    assert (rows, problems) == ([(None, "line 2", {"BLOCK": 64})], "")
    assert "did you mean `libtype`" in read(project, "{files: t.csv, where: {libtyp: asm}}")[1]
    assert "did you mean `tile`" in read(project, "{files: t.csv, rename: {tiles: BLOCK}}")[1]


def test_where_picks_files_by_shape_and_keeps_the_default(project):
    table(project, "t/G-N=1-K=2.json", M_LEQ_8=1, any=2)
    table(project, "t/G-N=3-K=2.json", any=3)
    table(project, "t/G.json", any=4)
    assert [c["BLOCK"] for *_, c in read(project, '{files: "t/*.json", where: {N: 1, M: [9]}}')[0]] == [2, 4]


def test_rows_that_can_never_be_chosen_are_warned_of(project):
    table(project, "t.json", any=1, M_LEQ_2=2, M_LEQ_64=3, M_GEQ_16=4, M_GEQ_32=5, m_leq_8=6)
    rows, _, warnings = read(project, "t.json")
    assert [label for _, label, _ in rows] == ["M_LEQ_64", "M_GEQ_32"]
    for part in ("t.json:2  any can never", "M_LEQ_2 can never", "M_GEQ_16 can never", "did you mean `M_LEQ_8`"):
        assert part in warnings
    assert [label for _, label, _ in read(project, "{files: t.json, bounds: [2]}")[0]] == ["M_LEQ_2", "any"]
    project.write("t.json", '{"any": {"BLOCK": 1},\n"any": {"BLOCK": null}}')
    rows, _, warnings = read(project, "t.json")
    assert rows == [(None, "any", {"BLOCK": None})] and "line 2 replaces it" in warnings
    project.write("t.csv", "M,BLOCK\n1,64\n1,128\n")
    assert "t.csv:3  this row has the keys of line 2" in read(project, "t.csv")[2]


def test_a_target_with_no_row_is_an_error_unless_configs_serve_it(project):
    table(project, "gfx942-G.json", any=64)
    assert "has a row for gfx950; there are tables for gfx942" in read(project, "gfx942-G.json")[1]
    _, problems, warnings = read(project, "gfx942-G.json", "configs: {BLOCK: 32}")
    assert not problems and "has a row for gfx950" in warnings


@pytest.mark.parametrize(
    "saved",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace(".", ",").encode(),
        ("sep=;\n" + CSV.replace(",", ";")).encode(),
        ("Tuned configs, March,,\n,,,\n" + CSV.replace("\n", ",,\n,,,\n\n")).encode(),
        CSV.replace("128", "128.0").replace("true", "TRUE").replace("false", "FALSE").encode(),
        CSV.replace(",", " , ").encode(),
        CSV.replace("128", "1.28E+02").encode(),
    ],
)
def test_a_spreadsheets_csv_reads_the_same(project, saved):
    (project.folder / "t.csv").write_bytes(saved)
    rows, problems, _ = read(project, "t.csv")
    assert not problems
    assert repr([(target, config) for target, _, config in rows]) == repr(
        [("gfx942", {"BLOCK": 128, "EVEN": True, "EPS": 0.5}), ("gfx950", {"BLOCK": 64, "EVEN": False, "EPS": 1.0})]
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", CSV.replace("128", '"1,024"'), "t.csv:2  `BLOCK` is `1,024`, where a separator"),
        ("t.csv", CSV.replace("128", "#REF!"), "formula or error"),
        ("t.csv", CSV.replace("128", "12B"), "other rows have numbers"),
        ("t.csv", "M,BLOCK\n1,16 KB\n", "a number with a unit"),
        ("t.csv", CSV.replace("2048", "1.06E+05"), "rounded"),
        ("t.csv", CSV.replace("7.25", "7,25"), "no column name"),
        ("t.csv", CSV.replace("7.25", '"7.25'), "quote is not closed"),
        ("t.csv", CSV.replace("gfx950", ""), "t.csv:3  `gfx` is empty"),
        ("t.csv", CSV.partition("\n")[2], "no header row"),
        ("t.xlsx", "PK", "save the sheet as CSV"),
        ("t.json", '{\n"any": {"BLOCK": 1 "A": 2}}', "t.json:2  is not valid JSON"),
        ("t.json", "", "t.json:1  has no buckets"),
        ("t.json", '{"BLOCK": 1}', "has no buckets"),
    ],
)
def test_a_table_that_cannot_be_read_gets_its_cause(project, name, text, message):
    project.write(name, text)
    assert message in read(project, name)[1]


def test_a_quoted_number_in_json_is_warned_of(project):
    table(project, "t.json", any={"BLOCK": "64"})
    assert 'any: `BLOCK` is the text "64"' in read(project, "t.json")[2]


def test_mistakes_in_the_entry_are_named(project):
    table(project, "tuned.json", any=64)
    assert "did you mean `tuned.json`" in read(project, "tunes.json")[1]
    assert (
        f"set in both `tables` ({project.folder}/tuned.json:3) and `matrix`"
        in read(project, "tuned.json", "matrix: {BLOCK: [1]}")[1]
    )


def test_rows_count_towards_the_limit_on_their_own_target_only(project):
    project.write("t.csv", "gfx,BLOCK\n" + "".join(f"gfx942,{n}\ngfx950,{n}\n" for n in range(300)))
    assert not read(project, "t.csv", f"matrix: {{A: {list(range(400))}}}")[1]
    with pytest.raises(ManifestError, match="300,000 variants"):
        read(project, "t.csv", f"matrix: {{A: {list(range(500))}}}")


@pytest.mark.triton
def test_rows_add_to_configs_and_carry_their_provenance(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    table(project, "gfx942-G-N=256-K=7168.json", any=64, M_LEQ_16=128, M_LEQ_8=64, M_LEQ_32=128)
    table(project, "gfx950-G.json", any=256)
    more = "configs: {BLOCK: 32}\n  matrix: {num_warps: [1, 2]}\n  exclude: {num_warps: 1}"
    variants = api.plan(manifest(project, '"*.json"', more)).variants
    assert [(v.target.name, v.config["BLOCK"], v.origin.shapes) for v in variants] == [
        ("gfx942", 32, ()),
        ("gfx942", 64, ({"M": "1..8, 33..", "N": 256, "K": 7168},)),
        ("gfx942", 128, ({"M": "9..32", "N": 256, "K": 7168},)),
        ("gfx950", 32, ()),
        ("gfx950", 256, ({"M": "1.."},)),
    ]
    assert variants[1].origin.rows == ("gfx942-G-N=256-K=7168.json, M_LEQ_8", "gfx942-G-N=256-K=7168.json, any")


@pytest.mark.triton
def test_errors_name_file_line_and_bucket(project):
    table(project, "t.json", M_LEQ_8=64, any={"BLOK": 64})
    manifest(project, "t.json", targets="gfx942")
    said = project.run("plan", "demo.yaml", expect=2).stderr
    assert "t.json:5  any: missing constexpr `BLOCK`" in said
    assert (
        "t.json:6  unknown key `BLOK` in any" in said and "did you mean `BLOCK`? If not, list it under `ignore`" in said
    )


@pytest.mark.triton
def test_a_missing_option_is_a_warning_that_a_flag_makes_an_error(project):
    table(project, "t.json", M_LEQ_8={"BLOCK": 64, "waves_per_eu": 2}, any=128)
    manifest(project, "t.json", targets="gfx942, sm_90")
    (warning,) = project.json("plan", "demo.yaml")["warnings"]
    assert warning["cause"] == "any lacks the compiler option `waves_per_eu`, which M_LEQ_8 sets to 2"
    project.run("plan", "demo.yaml", "--warnings-as-errors", "--target", "sm_90")
    project.run("plan", "demo.yaml", "--warnings-as-errors", expect=2)
    project.run("build", "demo.yaml", "--warnings-as-errors", expect=2)


@pytest.mark.triton
def test_a_failure_shows_its_row_and_rebuilds_from_the_manifest(project):
    table(project, "tables/t.json", any=3)
    manifest(project, "tables", targets="gfx942")
    done = project.run("build", "demo.yaml", "--json", expect=1)
    (variant,) = json.loads(done.stdout)["variants"]
    assert variant["rows"] == ["tables/t.json, any"] and "(tables/t.json, any)" in done.stderr
    project.run(*shlex.split(variant["failure"]["rebuild"])[1:], expect=1)


@pytest.mark.triton
def test_an_unknown_column_is_one_error(project):
    project.write("t.csv", "M,BLOCK,Num Warps,us\n1,64,4,1.5\n2,128,4,2.5\n")
    manifest(project, "t.csv")
    (problem,) = project.problems()
    assert problem.startswith("2: unknown key `Num Warps` in line 2, line 3") and "`num_warps`?" in problem


@pytest.mark.triton
def test_the_release_depends_on_neither_checkout_nor_order(project, tmp_path):
    table(project, "a.json", M_LEQ_8=64, any={"BLOCK": 64, "num_warps": 4})
    table(project, "b.json", any={"num_warps": 4, "BLOCK": 64})
    other = Project(shutil.copytree(project.folder, tmp_path / "gfx950"))
    table(other, "a.json", any={"num_warps": 4, "BLOCK": 64}, M_LEQ_8=64)
    manifest(project, "[a.json, b.json]", targets="gfx942")
    path = manifest(other, "[./b.json, a.json]", targets="gfx942")
    assert project.build()["releases"] == other.json("build", path)["releases"]


def test_a_librarys_whole_folder_of_tables_is_read(project):
    table(project, "t/flat/gfx950-NORM-N=96-K=640.json", M_LEQ_8=1, M_LEQ_16=2, M_LEQ_48=3, any=4)
    table(project, "t/flat/gfx942-BATCHED_NORM-B=4.json", M_GEQ_512=5, any={"BLOCK": 6, "hint": None})
    table(project, "t/gfx1250/gluon/norm/DEFAULT.json", M_LEQ_1={"BLOCK": 7, "hint": ".cg"})
    project.write("t/NOTES.md", "Not a table.")
    project.write(
        "t/csv/dense.csv",
        "gfx,cu_num,M,N,q_dtype_w,impl,BLOCK,us,tflops,bw,errRatio\n"
        "gfx942,304,3,96,torch.int8,asm,8,1.25,2.5,30.125,0.0\n"
        "gfx942,80,3,96,torch.int8,asm,9,1.5,2.0,20.5,0.01\n",
    )
    project.write(
        "t/csv/experts.csv",
        "gfx,token,model_dim,expert,topk,act_type,dtype,BLOCK,workers,us1,err2\n"
        "gfx1250,4,640,8,2,Activation.Gelu,torch.bfloat16,10,,3.5,0\n"
        "gfx1250,8,640,8,2,Activation.Gelu,torch.bfloat16,11,-1,4.5,0\n",
    )
    (parsed,), problems = read_manifests([manifest(project, "t", targets="gfx942, gfx950, gfx1250")])
    assert not problems
    assert [(warning.code, warning.fields) for warning in parsed.warnings] == [("unused", (("name", "M_LEQ_48"),))]
    experts = {"expert": 8, "model_dim": 640, "topk": 2}
    assert [
        (row.table.target, {key: s.value for key, s in row.settings.items()}, *shown_shapes(row_shapes([row.table])))
        for row in parsed.entries[0].configs
    ] == [
        ("gfx942", {"impl": "asm", "BLOCK": 8}, {"M": 3, "N": 96}),
        ("gfx942", {"impl": "asm", "BLOCK": 9}, {"M": 3, "N": 96}),
        ("gfx1250", {"BLOCK": 10}, experts | {"token": 4}),
        ("gfx1250", {"BLOCK": 11, "workers": -1}, experts | {"token": 8}),
        ("gfx942", {"BLOCK": 6, "hint": None}, {"M": "1..511", "B": 4}),
        ("gfx942", {"BLOCK": 5}, {"M": "512..", "B": 4}),
        ("gfx950", {"BLOCK": 1}, {"M": "1..8", "N": 96, "K": 640}),
        ("gfx950", {"BLOCK": 2}, {"M": "9..16", "N": 96, "K": 640}),
        ("gfx950", {"BLOCK": 4}, {"M": "17..", "N": 96, "K": 640}),
        ("gfx1250", {"BLOCK": 7, "hint": ".cg"}, {"M": 1}),
    ]
