import shutil

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from build_farm import api
from build_farm.analysis.diff import compare, violations
from build_farm.model.arguments import Constant, Group
from build_farm.model.variants import Winner
from build_farm.report.changes import diff_lines, diff_markdown
from tests.support import synthetic
from tests.support.servers import static_files


@pytest.fixture
def copy(edited, project):
    shutil.copytree(edited.folder, project.folder, dirs_exist_ok=True)
    return project


def kinds(change):
    return [cause["kind"] for cause in change["causes"]]


def test_a_table_edit_gives_each_change_its_row_shapes_and_figures_with_the_regression_first(edited):
    diff = edited.json("diff", "demo:v1", "demo")
    summary = [(c["kind"], c["name"], kinds(c), [shape["M"] for shape in c["shapes"]]) for c in diff["changes"]]
    assert summary == [
        ("changed", "tuned", ["table row"], ["65..512"]),
        ("changed", "listed", ["config"], []),
        ("changed", "tuned", ["table row"], ["1..16"]),
        ("removed", "tuned", ["table row"], ["513.."]),
    ]
    worst, listed, merged, _ = diff["changes"]
    assert "spills" in worst["regressions"] and not merged["regressions"]
    assert worst["old"]["resources"]["spills"] == 0 < worst["new"]["resources"]["spills"]
    assert worst["old"]["size"] < worst["new"]["size"] and worst["old"]["occupancy"] == 8
    assert worst["causes"][0]["detail"].endswith("waves_per_eu 0 -> 8  (NORM-N=64.json, M_LEQ_512)")
    assert listed["causes"][0]["detail"] == "BLOCK 128 -> 256"
    assert diff["lost"] == [
        {"name": "tuned", "target": "gfx942", "shapes": [{"M": "513..", "N": 64}], "signatures": []}
    ]
    assert diff["counts"] == {"changed": 3, "added": 0, "removed": 1, "unchanged": 2}
    output = edited.run("diff", "demo:v1", "demo").stdout
    assert output.index("no longer serves M=513.. N=64") < output.index("new spills") < output.index("BLOCK 128 -> 256")
    assert f"spills 0 -> {worst['new']['resources']['spills']}" in output


@pytest.mark.parametrize(
    ("checks", "forwards", "backwards"),
    [
        ({}, False, False),
        ({"fail_on_spills": True}, True, False),
        ({"fail_on_lost_coverage": True}, True, False),
        ({"fail_outside": ["tuned"]}, True, True),
        ({"fail_outside": ["tun*", "listed"]}, False, False),
    ],
)
def test_each_check_fails_for_its_own_reason_only(edited, checks, forwards, backwards):
    assert bool(api.diff("demo:v1", "demo", store=edited.store, **checks).violations) == forwards
    assert bool(api.diff("demo", "demo:v1", store=edited.store, **checks).violations) == backwards
    same = api.diff("demo", "demo", store=edited.store, **checks)
    assert (same.violations, same.changes, same.lost, same.unchanged) == ((), (), (), 5)


def test_the_flags_set_the_exit_code(edited):
    flags = ["--fail-on-spills", "--fail-on-lost-coverage", "--fail-outside", "tuned"]
    done = edited.run("diff", "demo:v1", "demo", "--markdown", *flags, expect=1)
    assert done.stderr.splitlines() == [
        "failed: new spills in tuned on gfx942",
        "failed: lost coverage in tuned on gfx942",
        "failed: changes outside tuned: listed",
    ]
    assert MarkdownIt("js-default").render(done.stdout).count("<table>") == 4
    assert "did you mean `tuned`?" in edited.run("diff", "demo:v1", "demo", "--fail-outside", "tund", expect=2).stderr


def test_either_side_may_be_remote(edited, bucket, project):
    api.push("demo:v1", bucket, store=edited.store)
    with static_files(edited.store) as url:
        diff = project.json("diff", "demo:v1", "demo", "--old-store", bucket, "--new-store", url)
    assert diff == edited.json("diff", "demo:v1", "demo")
    against = edited.json("plan", "demo.yaml", "--store", bucket, "--against", "demo:v1")
    assert against["against"] == {"demo": diff["old"]["digest"]}


def test_a_target_that_a_store_lacks_is_not_called_removed_and_passes_no_check(tmp_path):
    synthetic.release(tmp_path / "old")
    synthetic.release(tmp_path / "new", edits=[0])
    api.fetch("demo", tmp_path / "new", store=tmp_path / "part", targets=["sm_90"])
    diff = api.diff("demo", "demo", old_store=tmp_path / "old", new_store=tmp_path / "part", fail_on_spills=True)
    assert {(c.kind, c.member.target.name, c.causes[0].kind) for c in diff.changes} == {("changed", "sm_90", "source")}
    assert (diff.lost, diff.not_compared, len(diff.violations)) == ((), ("gfx942",), 1)


def test_entries_and_targets_that_come_and_go_are_named_as_the_cause(tmp_path):
    synthetic.release(tmp_path, tag="old", kernels=1, variants=1)
    synthetic.release(tmp_path, targets=["gfx942"], variants=2)
    diff = api.diff("demo:old", "demo", store=tmp_path)
    assert {(change.kind, change.causes[0].kind) for change in diff.changes} == {
        ("added", "config"),
        ("added", "entry"),
        ("removed", "target"),
    }
    assert [(loss.entry, loss.target, loss.signatures) for loss in diff.lost] == [
        ("k0", "sm_90", (("k0", {"x": "*fp32:16"}),))
    ]


def test_another_toolchain_is_the_cause_only_where_the_code_differs(tmp_path):
    synthetic.release(tmp_path, targets=["gfx942"], kernels=1)
    old = api.show("demo", store=tmp_path)
    (shard,), (toolchain,) = old.shards, old.root.toolchains
    first, *rest = shard.variants
    root = replace(old.root, toolchains=(replace(toolchain, version="1"),))
    shard = replace(shard, variants=(replace(first, built=replace(first.built, digest="sha256:other")), *rest))
    diff = compare(old, replace(old, root=root, shards=(shard,)))
    assert [list(map(str, change.causes)) for change in diff.changes] == [["toolchain: triton 0 -> triton 1"]]
    assert "toolchain: triton 0 -> triton 1" in diff_lines(diff)


@pytest.mark.parametrize(
    ("before", "after", "is_lost"),
    [
        (("*fp32:16", "i32:16"), ("*fp32", "i32"), False),
        (("*fp32:16", Constant(1)), ("*fp32:16", "i32"), False),
        (("*fp32", "i32"), ("*fp32", "i32:16"), True),
        (("*fp32", "i32"), ("*fp32", "i32", "i32"), True),
    ],
)
def test_a_tuple_argument_loses_coverage_only_if_the_new_variant_cannot_serve_it(tmp_path, before, after, is_lost):
    synthetic.release(tmp_path, targets=["gfx942"], kernels=1, variants=1)
    contents = api.show("demo", store=tmp_path)

    def taking(items):
        (shard,) = contents.shards
        (variant,) = shard.variants
        arguments = (Group(items), *variant.specialization.arguments[1:])
        variant = replace(variant, specialization=replace(variant.specialization, arguments=arguments))
        return replace(contents, shards=(replace(shard, variants=(variant,)),))

    assert bool(compare(taking(before), taking(after)).lost) == is_lost


def test_a_row_that_only_moved_is_no_change(edited):
    old = api.show("demo", store=edited.store)

    def moved(variant):
        return replace(variant, origins=tuple(replace(o, rows=tuple(f"{r}0" for r in o.rows)) for o in variant.origins))

    new = replace(old, shards=tuple(replace(s, variants=tuple(map(moved, s.variants))) for s in old.shards))
    assert new != old and compare(old, new).changes == ()


def test_markdown_fits_a_comment_however_much_changed(tmp_path):
    for tag, edits in (("old", []), (None, [0, 1])):
        synthetic.release(tmp_path, variants=500, size=8, edits=edits, tag=tag)
    output = "\n".join(diff_markdown(api.diff("demo:old", "demo", store=tmp_path)))
    assert "2,000 changed" in output and "more." in output and len(output) < 65_536


def test_plan_predicts_exactly_what_is_compiled_and_names_the_input(edited):
    predicted = {v["id"]: v["causes"] for v in edited.plan["variants"] if not v["cached"]}
    assert predicted.keys() == {v["id"] for v in edited.report["variants"] if v["status"] == "built"}
    assert sorted((cause["kind"], cause["detail"][:16]) for (cause,) in predicted.values()) == [
        ("config", "BLOCK 128 -> 256"),
        ("table row", "BLOCK 256 -> 409"),
    ]


def test_plan_and_diff_tell_source_env_and_signature_apart(edited, copy):
    copy.edit("ops.py", "row / tl.sum(row)", "row - tl.sum(row)")
    copy.edit("demo.yaml", '"*fp16:16:small", n: i32}', '"*fp16:16:small", n: "i32:16"}')
    copy.edit("demo.yaml", "- name: steady\n", "- name: steady\n  env: {MODE: fast}\n")
    copy.edit("NORM-N=64.json", "4096", "64")
    expected = {("tuned", "source"), ("tuned", "source", "table row")}
    expected |= {("listed", "source", "signature"), ("steady", "source", "env")}
    assert {(v["name"], *kinds(v)) for v in copy.json("plan", "demo.yaml")["variants"]} == expected
    copy.build("-j1")
    before = edited.report["releases"]["demo"]
    diff = copy.json("diff", before, "demo")
    assert {(change["name"], *kinds(change)) for change in diff["changes"]} == expected
    assert [(loss["name"], loss["signatures"]) for loss in diff["lost"]] == [
        ("listed", [{"kernel": "norm", "signature": {"x": "*fp16:16:small", "n": "i32"}}])
    ]
    assert api.diff("demo", before, store=copy.store).lost == ()


def test_a_variant_that_is_now_dropped_is_a_regression_and_loses_its_shapes(copy):
    rules = "  limits: {spills: 0}\n  known_failures: {BLOCK: 4096}\n"
    copy.edit("demo.yaml", "- name: tuned\n", f"- name: tuned\n{rules}")
    copy.build("--tag", "dropped")
    diff = api.diff("demo:v1", "demo:dropped", store=copy.store)
    assert (diff.changes[0].regressions, diff.lost[0].shapes) == (("dropped",), ({"M": "65..", "N": 64},))
    assert "  dropped by `known_failures` (resources)" in diff_lines(diff)


def test_an_op_loses_what_its_contract_no_longer_accepts_though_no_variant_changes(project):
    project.kernels("@triton.jit\ndef move(x, y, n):\n    tl.store(y + n, tl.load(x))", "moving.py")
    op = "{name: scale, kernel: 'moving:move', args: {x: 'fp32[M]', y: 'fp32[M]'}, writes: y"
    for tag, rest in (("old", "shapes: {M: 0..64}, grid: 1"), ("new", "shapes: {M: [0..8, 33..64]}, grid: 2")):
        project.write("op.yaml", f"{{version: 1, name: op, targets: sm_90, ops: {op}, pass: [x, y, n: M], {rest}}}}}")
        api.build(project.folder / "op.yaml", store=project.store, tag=tag, jobs=1)
    diff = api.diff("op:old", "op:new", store=project.store)
    assert (diff.changes, [loss.shapes for loss in diff.lost]) == ((), [({"M": "9..32"},)])
    assert "also changed: the contract of scale on sm_90, the grid of scale on sm_90" in diff_lines(diff)
    assert api.diff("op:new", "op:old", store=project.store).lost == ()


def test_other_winners_count_as_a_change_to_their_entry(tmp_path):
    synthetic.release(tmp_path, targets=["gfx942"])
    old = api.show("demo", store=tmp_path)
    pinned = replace(old.shards[0], winners=(Winner({}, {"BLOCK": 1}),))
    diff = compare(old, replace(old, shards=(pinned, old.shards[1])))
    assert list(violations(diff, spills=True, coverage=True, only=["k1"])) == ["changes outside k1: k0"]


def test_plan_writes_nothing_and_says_when_only_the_cache_is_missing(copy):
    shutil.rmtree(copy.store / "cache")
    before = {path: path.stat().st_mtime_ns for path in copy.store.rglob("*")}
    output = copy.run("plan", "demo.yaml").stdout
    assert "2 of tuned on gfx942: cache: the release has it" in output and "5 variants to compile, 0 cached." in output
    assert {path: path.stat().st_mtime_ns for path in copy.store.rglob("*")} == before
    assert "no store at nowhere" in copy.run("plan", "demo.yaml", "--store", "nowhere", expect=3).stderr
