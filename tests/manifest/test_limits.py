"""Input past a stated limit is refused, and the limit is named."""

import json

import pytest

from build_farm.manifest.reader import read_manifests
from build_farm.planner.ops.op_entries import expand_ops
from tests.support.sample_op import write_sample


def commas(pattern, count):
    return ",".join(pattern.format(n, n + 1) for n in range(count))


def causes(path):
    manifests, problems = read_manifests([path])
    expand_ops(manifests, problems)
    return "\n".join(problem.cause for problem in problems)


ENTRIES = {
    "16,777,216 characters": "x-a: &a " + "a" * 10**5 + ", x-b: [" + commas("*a", 200) + "]",
    "10,000 keys in one mapping": "x-a: {<<: [" + commas("{{k{}: 1}}", 10_001) + "]}",
    "200 errors": commas("k{}: 1", 300),
    "100,000 bytes": "env: {A: " + "a" * 100_001 + "}",
    "100 folders": "tables: " + "a/" * 101,
    "4 `**`": 'tables: "**/**/**/**/**"',
    "10,000 values": "tables: {files: ., where: {M: [" + commas("{}", 10_001) + "]}}",
}
TABLES = {
    "100 digits": ("csv", "B\n" + "9" * 5000),
    "250,000 lines": ("csv", "B\n" * 250_001),
    "1,000 columns": ("csv", commas("c{}", 1001)),
    "2,000,000 cells": ("csv", commas("c{}", 1000) + "\n1" * 2001),
    "limit of 100 digits": ("json", '{"any": {"B": ' + "9" * 5000 + "}}"),
    "32 levels": ("json", "[" * 100_000),
    "1,000,000 values": ("json", "[" + "1," * 10**6 + "1]"),
    "10,000 keys in one object": ("json", "{" + commas('"{}": 1', 10_001) + "}"),
    "10,000 buckets": ("json", "{" + commas('"{1}": {{"a": {{}}}}', 5001) + "}"),
    "1,000 characters in one key": ("json", json.dumps({"a" * 1001: {}})),
}


@pytest.mark.parametrize("limit", ENTRIES)
def test_a_manifest_past_a_limit_is_refused(project, limit):
    assert limit in causes(project.manifest(f"- {{name: k, kernel: 'm:k', {ENTRIES[limit]}}}"))


@pytest.mark.parametrize("limit", TABLES)
def test_a_table_past_a_limit_is_refused(project, limit):
    suffix, text = TABLES[limit]
    (project.folder / f"t.{suffix}").write_text(text)
    assert limit in causes(project.manifest(f"- {{name: k, kernel: 'm:k', tables: t.{suffix}}}"))


def test_a_spreadsheets_empty_rows_and_columns_count_towards_no_limit(project):
    (project.folder / "t.csv").write_text("X" + "," * 2000 + "\n1" + "\n,,," * 300_000)
    assert not causes(project.manifest("- {name: k, kernel: 'm:k', tables: t.csv}"))


def test_the_rows_of_all_of_an_entrys_tables_count_together(project, monkeypatch):
    monkeypatch.setattr("build_farm.manifest.tables.configs.MAX_ROWS", 3)
    project.write("t.csv", "X\n1\n2\n")
    assert "limit of 3 rows" in causes(project.manifest("- {name: k, kernel: 'm:k', tables: [t.csv, t.csv]}"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("OUT: T}", "OUT: T, a0: 3, " + commas("a{1}: a{0} * a{0}", 60) + "}", "over 128 bits"),
        ('"fp32[N]"', '"fp32[N' + " " * 2000 + ']"', "2,000 characters"),
    ],
    ids=["squares", "tensor"],
)
def test_an_op_past_a_limit_is_refused(project, old, new, said):
    path = write_sample(project)
    project.edit("demo.yaml", old, new)
    assert said in causes(path)


def test_an_op_with_too_many_cases_is_refused_before_they_are_tried(project):
    path = write_sample(project)
    project.edit(
        "demo.yaml", "    args:\n", "    args:\n" + "".join(f'      y{n}: "fp32[N]:optional"\n' for n in range(40))
    )
    project.edit("demo.yaml", "pass: [", "pass: [" + commas("y{}", 40) + ",")
    assert "over 100,000 cases" in causes(path)
