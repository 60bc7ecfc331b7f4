import codecs
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from build_farm import ManifestError
from build_farm.manifest.reader import read_manifests
from build_farm.toolchains.registry import why_reserved

PLAIN = """\
version: 1
name: demo
targets: [gfx942, sm_90]
env: {MODE: 1}
kernels:
  - name: a
    kernel: ops:k
    signature: {x: "*bf16:16", n: "i32:16"}  # not *bf16
    configs:
      - {BLOCK: 64, EPS: 1.0e-5, num_warps: 4}
      - {BLOCK: 128, EPS: 1.0e-5, num_warps: 4}
    matrix: {ON: [true, false]}
    limits: {spills: 0}
"""
ANCHORED = """\
---
version: 1
name: demo
targets: [GFX942, "gfx942:sramecc+:xnack-", sm90a]
env: {MODE: "1"}
x-base: &base {BLOCK: 64, EPS: 1e-5, num_warps: 4}
kernels:
  name: a
  kernel: ops:k
  signature:
    x: '*bf16:16'
    n: i32:16
  configs: [*base, {<<: *base, BLOCK: 0x80}]
  matrix: {ON: [True, no]}
  limits: {spills: 0}
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("manifest") / "demo.yaml"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            return read_manifests([path], why_reserved)
        except ManifestError as error:
            return [], list(error.problems)

    return read


def meaning(result):
    (manifest,), problems = result
    assert not problems
    return [
        (
            (entry.name, entry.kernel, entry.targets, entry.env, entry.limits),
            [{key: repr(s.value) for key, s in row.settings.items()} for row in entry.signatures + entry.configs],
            {key: [repr(s.value) for s in values] for key, values in entry.matrix.items()},
        )
        for entry in manifest.entries
    ]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-16"),
        PLAIN + "---\n",
        ANCHORED,
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(read, content):
    assert meaning(read(content)) == meaning(read(PLAIN))


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("version: 1", "version: 2", 1, "version 2 is newer"),
        ("version: 1\n", "", 1, "has no `version`"),
        ("name: demo", "name: ../demo", 2, "invalid name '../demo'"),
        ("targets:", "target:", 3, "did you mean `targets`?"),
        ("sm_90", "sm-90", 3, "did you mean `sm_90`?"),
        ("targets: [gfx942, sm_90]\n", "\n", 6, "has no targets"),
        ("MODE: 1", "TRITON_INTERPRET: 1", 4, "cannot set TRITON_INTERPRET"),
        ("env: {MODE: 1}", "python_path: [nowhere]", 4, "unknown `python_path` folder `nowhere`"),
        ("env: {MODE: 1}", "define_targets: {gfx1150: {}}", 4, "has no limits"),
        ("env: {MODE: 1}", "define_targets: {mi300: {like: gfx942}}", 4, "invalid architecture `mi300`"),
        ("ops:k", "ops.k", 7, "does not name a kernel"),
        ("name: demo", "name:\xa0demo", 3, "no-break space on line 2"),
        ("    kernel", "\tkernel", 7, "indent with spaces"),
        ('"*bf16:16"', "*bf16", 8, 'did you mean "*bf16"?'),
        ("BLOCK: 64", "BLOCK: 064", 10, "octal"),
        ("BLOCK: 64", "BLOCK: tl.flaot32", 10, "did you mean `tl.float32`?"),
        ("BLOCK: 64", "BLOCK: !!python/name:os.system x", 10, "unsupported YAML tag"),
        ("BLOCK: 64", "BLOCK: *nothing", 10, "undefined or recursive alias"),
        ("BLOCK: 64", "BLOCK: &self [*self]", 10, "undefined or recursive alias"),
        ("[true, false]", "[]", 12, "yields nothing"),
        ("{ON:", "{BLOCK:", 12, "set in both `configs`"),
        ("spills: 0", "spills: -1", 13, "whole number"),
        ("spills: 0", "spill: 0", 13, "did you mean `spills`?"),
        ("    limits: {spills: 0}", "  - {name: a, kernel: 'ops:j'}", 13, "duplicate entry name"),
        ("    limits: {spills: 0}", "name: other", 13, "duplicate key `name`; the first is on line 2"),
        ("    limits: {spills: 0}", "---\nname: other", 14, "second YAML document"),
    ],
)
def test_one_mistake_gives_one_error_on_its_line(read, old, new, line, said):
    (problem,) = read(PLAIN.replace(old, new, 1))[1]
    assert problem.at.line == line
    assert said in str(problem)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (PLAIN + "#" * 2**22, "larger than the limit of 4,194,304 bytes"),
        ("[" * 100_000, "limit of 32 levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "limit of 32 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "1,000,000 values"),
        (PLAIN.replace("ON: [true, false]", ", ".join(f"K{n}: [1, 2]" for n in range(99))), "limit is 250,000"),
        (b"name: caf\xe9", "not UTF-8"),
        ("# Nothing.", "is empty"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_past_a_limit_is_refused_before_it_is_expanded(read, content, said):
    (problem,) = read(content)[1]
    assert said in problem.cause


def test_a_folder_gives_the_manifests_in_it(tmp_path):
    for name in ("b.yml", "a.yaml", "notes.txt", ".hidden.yaml"):
        (tmp_path / name).write_text(PLAIN.replace("demo", name[0]))
    manifests, problems = read_manifests([tmp_path, tmp_path / "a.yaml"])
    assert ([manifest.name for manifest in manifests], problems) == (["a", "b"], [])
    (tmp_path / "c.yaml").write_text(PLAIN.replace("demo", "a"))
    assert "duplicate manifest name `a`" in read_manifests([tmp_path])[1][0].cause


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
scalars |= st.text(st.characters(exclude_categories=["Cs"]), max_size=8) | st.sampled_from(["*bf16", "no", "010"])
configs = st.dictionaries(st.text("ABNY_no", min_size=1, max_size=4), scalars | st.lists(scalars, max_size=2))


@given(st.lists(configs, min_size=1, max_size=3), st.sampled_from([True, False, None]))
def test_what_a_yaml_library_writes_is_read_back_with_its_types(read, rows, flow):
    entry = {"name": "a", "kernel": "m:k", "configs": rows}
    text = yaml.safe_dump(
        {"version": 1, "name": "n", "targets": ["sm_90"], "kernels": [entry]}, default_flow_style=flow
    )
    assert meaning(read(text))[0][1][1:] == [{key: repr(value) for key, value in row.items()} for row in rows]


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, len(PLAIN)), st.integers(0, 6), st.text(" \n\t:-[]{},*&!#\"'|>?%0x<\0é"))))
def test_any_damage_to_the_text_gives_located_problems_and_no_crash(read, edits):
    text = PLAIN
    for at, cut, inserted in edits:
        text = text[:at] + inserted + text[at + cut :]
    manifests, problems = read(text)
    assert problems or manifests[0].entries
    assert all(1 <= problem.at.line <= text.count("\n") + 1 and problem.remedy for problem in problems)


KEYS = "version name targets define_targets python_path env limits kernels kernel signature configs matrix exclude"
trees = st.recursive(
    scalars | st.sampled_from(["gfx942", "m:k"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*KEYS.split(), "target", "like", "gfx1150"]), inner, max_size=4)
    ),
    max_leaves=8,
)


@settings(max_examples=500)
@given(st.sampled_from(KEYS.split()), trees, st.booleans())
def test_any_value_under_any_key_is_read_or_reported(read, key, value, in_entry):
    entry = {"name": "a", "kernel": "m:k"}
    document = {"version": 1, "name": "n", "targets": ["sm_90"], "kernels": [entry]}
    (entry if in_entry else document)[key] = value
    manifests, problems = read(json.dumps(document))
    assert problems or (manifests[0].name and manifests[0].entries[0].targets)
