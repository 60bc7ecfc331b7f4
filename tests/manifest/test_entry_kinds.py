"""What every kind of entry must do. A new kind needs only an example here."""

import hashlib
import json
import subprocess
import sys

import msgspec
import pytest
import yaml
from jsonschema import Draft7Validator

from build_farm import api
from build_farm.manifest.entries import KINDS
from build_farm.manifest.entries.common import COMMON_KEYS
from build_farm.manifest.reader import read_manifests
from build_farm.model.manifest import Entry
from build_farm.model.recording import HOST_FOLDER
from build_farm.planner.ops.op_entries import expand_ops

EXAMPLES = {
    "kernel": {"kernel": "m:k", "signature": {"x": "*fp32:16"}, "matrix": {"A": [1, 2]}, "tables": "t.json"},
    "call": {"call": "m:f", "args": ["T[M, 8].T", {"tuple": [1, "M"]}], "shapes": {"M": "1..9", "T": ["bf16"]}},
    "objects": {"objects": "*.co", "block": [64, 2]},
    "source": {
        "source": "k.hip",
        "function": "k<{A}>",
        "matrix": {"A": [1]},
        "flags": {"hip": "-O2"},
        "block": "A * 64",
    },
    "recording": {"recording": "run.jsonl"},
    "op": {
        "kernel": "m:k",
        "args": {"x": "bf16[M]", "y": "bf16[M]"},
        "writes": "y",
        "shapes": {"M": "1..64"},
        "pass": ["x", "y", "M"],
        "grid": "cdiv(M, BLOCK)",
        "tables": "t.json",
    },
}
TOP = {"version": 1, "name": "demo", "targets": ["gfx942"], "env": {"A": "1", "B": "1"}, "setup": "first"}
TOP["limits"] = {"spills": 4, "threads": 256}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def document(kind, without=None, **keys):
    entry = {"name": "a", **EXAMPLES[kind], **keys}
    return TOP | {KINDS[kind].under: [{key: value for key, value in entry.items() if key != without}]}


def read(project, content):
    project.write("t.json", '{"M_LEQ_8": {"BLOCK": 8}, "any": {"BLOCK": 16}}')
    project.write("a.co", "")
    project.write("k.hip", "")
    project.write("run.jsonl", json.dumps({"format": 1, "kernel": "m:k", "target": "gfx942", "config": {"A": 1}}))
    manifests, problems = read_manifests([project.write("demo.yaml", yaml.safe_dump(content, sort_keys=False))])
    (manifest,) = expand_ops(manifests, problems)
    return manifest, problems


def summary(project, problems):
    """Each problem's code and fields, and the key on its line."""
    lines = (project.folder / "demo.yaml").read_text().splitlines()
    return [(p.code, dict(p.fields), lines[p.at.line - 1].strip(" -").partition(":")[0]) for p in problems]


def test_the_example_is_read_and_survives_json(project, kind):
    manifest, problems = read(project, document(kind))
    (entry,) = manifest.entries
    assert (problems, manifest.warnings, entry.kind, entry.name) == ([], (), kind, "a")
    assert msgspec.json.decode(msgspec.json.encode(entry), type=Entry) == entry


def test_reading_looks_at_no_file_or_variable_that_it_does_not_report(project, kind):
    """A build would miss a change of any other."""
    read(project, document(kind, **{"capture": {"JIT_DIR": "*.so"}} if kind == "call" else {}))
    content = project.write(f"{HOST_FOLDER}/{hashlib.sha256().hexdigest()}", "").relative_to(project.folder)
    line = {"format": 2, "kernel": "inductor", "target": "gfx942", "host_file": "a", "content": str(content)}
    project.write("run.jsonl", json.dumps(line))
    script = """
        import os, tempfile
        from build_farm.manifest.outlines import LastBuild
        from build_farm.manifest.top_level import read_manifest
        from build_farm.workers.dependencies import Inputs
        from pathlib import Path

        def reported():
            manifest = read_manifest(Path("demo.yaml"), [], lambda *_: None, LastBuild())
            return {item.partition(":")[2] for part in (manifest, *manifest.outlines) for item in part.inputs}

        class Watched(dict):
            def get(self, name, default=None):
                variables.add(name)
                return super().get(name, default)
            __getitem__ = get

        reported()  # Its imports are not inputs.
        variables, files, os.environ = set(), Inputs(tempfile.mkdtemp(dir=".")), Watched(os.environ)
        known = reported()
        folders = {os.path.dirname(path) for path in known if "*" in path}
        seen = {os.path.normpath(item.partition(":")[2]) for item in files.used()}
        print(sorted((seen | variables) - known - folders), len(seen) > 0)
    """
    assert project.python(script).stdout == "[] True\n"


def test_the_top_level_is_inherited(project, kind):
    (entry,) = read(project, document(kind))[0].entries
    assert ([target.name for target in entry.targets], entry.env, entry.limits) == (
        ["gfx942"],
        TOP["env"],
        TOP["limits"],
    )
    assert [module.value for module in entry.setup] == ["first"]


def test_common_keys_are_merged_over_the_top_level(project, kind):
    keys = {"targets": "sm_90", "env": {"B": "2"}, "limits": {"spills": 0}}
    if kind != "op":  # An op must build every variant, and has only the manifest's `setup`.
        keys |= {"setup": "second", "known_failures": {"A": 1}, "native_ops": "_C::op"}
        assert {"name", *keys} == COMMON_KEYS.keys()
    manifest, problems = read(project, document(kind, **keys))
    (entry,) = manifest.entries
    assert (problems, [target.name for target in entry.targets]) == ([], ["sm_90"])
    assert (entry.env, entry.limits) == ({"A": "1", "B": "2"}, {"spills": 0, "threads": 256})
    assert [module.value for module in entry.setup] == (["first", "second"] if "setup" in keys else ["first"])
    assert entry.native_ops == (("_C::op",) if "native_ops" in keys else ())
    assert any(rule.matches({"A": 1}) for rule in entry.known_failures) == ("known_failures" in keys)


def test_an_unknown_key_is_reported_by_reader_and_schema(project, kind):
    content = document(kind, zzz=1)
    assert summary(project, read(project, content)[1]) == [("unknown-key", {"name": "zzz"}, "zzz")]
    assert not Draft7Validator(api.schema()).is_valid(content)


def test_a_misspelt_key_is_one_error(project, kind):
    for key, value in EXAMPLES[kind].items():
        typo = key + key[-1]
        _, problems = read(project, document(kind, without=key, **{typo: value}))
        assert summary(project, problems) == [("unknown-key", {"name": typo}, typo)]
        assert problems[0].remedy == f"did you mean `{key}`?"


def test_a_required_key_cannot_be_null(project, kind):
    for key in (name for name, key in KINDS[kind].keys.items() if key.required):
        _, problems = read(project, document(kind, **{key: None}))
        assert summary(project, problems) == [("missing-key", {"name": key}, "name")]


@pytest.mark.parametrize("value", [None, "?", -1, [], [None], [[1]], {"a": None}, [{"a": {"b": []}}]], ids=str)
def test_any_value_under_any_key_is_read_or_reported(project, kind, value):
    for key in KINDS[kind].keys:
        manifest, problems = read(project, document(kind, **{key: value}))
        assert problems or manifest.entries, key


def test_the_example_is_valid_under_the_schema(kind):
    Draft7Validator(api.schema()).validate(document(kind))


def test_the_schema_needs_no_yaml_library():
    script = "import sys, runpy; sys.modules['yaml'] = None; runpy.run_module('build_farm', run_name='__main__')"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, "schema"])) == api.schema()


@pytest.mark.parametrize(("suffix", "differs"), [(".T:stride(16, 1)", True), (".T", False), (":stride(16, 1)", False)])
def test_a_layout_that_differs_between_calls_and_ops_is_a_warning(project, suffix, differs):
    tensor = f"bf16[M, 8]{suffix}"
    both = document("call", args=[tensor]) | document("op", name="b", args={"x": tensor, "y": "bf16[M]"})
    manifest, problems = read(project, both)
    layouts = {"call": "bf16[8, M]:stride(1, 16)", "op": "bf16[8, M]:stride(16, 1)"}
    expected = [("ambiguous", layouts, f"{tensor.partition(':')[0]}"), ("ambiguous", layouts, "x")] if differs else []
    assert (problems, summary(project, manifest.warnings)) == ([], expected)
    if differs:
        (operand,), declared = manifest.entries[0].call.positional[0], manifest.entries[1].op.contract.tensors["x"]
        assert (operand.shape, operand.strides, operand.transposed) == ("M, 8,", "16, 1,", True)
        assert (declared.shape, declared.strides) == (("8", "M"), ("16", "1"))
