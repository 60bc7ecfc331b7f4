"""The reference, the schema and `--help` leave out nothing that the product has, and have nothing that it lacks."""

import re
import shlex
from typing import get_args

import pytest
import yaml
from jsonschema import Draft7Validator

import build_farm
from build_farm import api
from build_farm.cli import commands
from build_farm.manifest.reader import read_manifests
from build_farm.model.errors import BuildFarmError, Code
from tests.support.project import REPOSITORY

REFERENCE = REPOSITORY / "docs/reference"
SOURCE = "\n".join(path.read_text() for path in (REPOSITORY / "build_farm").rglob("*.py"))
HEAD = "version: 1\nname: demo\ntargets: gfx942\n"
MANIFESTS = [path for folder in ("manifests", "benchmarks") for path in sorted((REPOSITORY / folder).rglob("*.yaml"))]


def rows(page, heading):
    """Return the cells of each row of the table under a heading."""
    section = (REFERENCE / f"{page}.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    return [line[2:-1].split("| ") for line in section.partition("|---")[2].splitlines() if line.startswith("| ")]


def words(cell):
    return set(re.findall("`(.+?)`", cell))


def names(page, heading):
    return {word.partition("(")[0] for row in rows(page, heading) for word in words(row[0])}


def test_the_reference_has_every_command_with_just_its_flags():
    listed = {re.search(r"`(\w+)", row[0])[1]: words(row[2]) for row in rows("commands", "All commands")}
    assert listed == {
        name: {flag for own in command.params for flag in (*own.opts, *own.secondary_opts) if flag.startswith("-")}
        for name, command in commands.commands.items()
    }


def test_the_reference_has_every_exit_code_variable_and_function():
    def codes(kind):
        return {kind.exit_code}.union(*map(codes, kind.__subclasses__()))

    assigned = {int(code) for line in re.findall(r"exit_code = .*", SOURCE) for code in re.findall(r"\d+", line)}
    assert {int(row[0]) for row in rows("commands", "Exit codes")} == {0} | codes(BuildFarmError) | assigned
    variables = words((REFERENCE / "variables.md").read_text())
    assert set(re.findall(r"\b(?:BUILD_FARM|GITHUB)_[A-Z_]+", SOURCE)) <= variables
    assert names("python-api", "`build_farm.api`") == set(api.__all__)


def test_the_reference_has_every_public_name_and_problem_code():
    classes = set(re.findall(r"(?m)^### `(\w+)`", (REFERENCE / "python-api.md").read_text()))
    assert names("python-api", "Launching") | classes | names("python-api", "Errors") == set(build_farm.__all__)
    assert names("json", "Problem codes") == set(get_args(Code))


def test_the_reference_gives_each_errors_base_classes():
    listed = {words(row[0]).pop(): words(row[1]) for row in rows("python-api", "Errors")}
    assert listed == {name: {base.__name__ for base in getattr(build_farm, name).__bases__} for name in listed}


def records(schema):
    if isinstance(schema, dict):
        if schema.get("additionalProperties") is False:
            yield schema
        for part in schema.values():
            yield from records(part)


def test_the_reference_has_just_the_declared_keys():
    described = list(records(api.schema()))
    assert all(key["description"] for record in described for key in record["properties"].values())
    listed = {frozenset(words(row[1])) for row in rows("manifest", "All keys")}
    assert listed == {frozenset(record["properties"]) for record in described}


def test_the_schema_accepts_every_example():
    Draft7Validator.check_schema(api.schema())
    assert len(MANIFESTS) > 3
    for path in MANIFESTS:
        Draft7Validator(api.schema()).validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("text", "where"),
    [
        ("kernels: [{name: a, kernel: 'm:k', config: []}]", "kernels/0"),
        ("kernels: [{name: a, call: 'm:f', matrix: {}}]", "kernels/0"),
        ("kernels: [{name: a, kernel: m.k}]", "kernels/0/kernel"),
        ("kernels: {name: a, kernel: 'm:k', limits: {spills: none}}", "kernels/limits/spills"),
        ("kernels: [{name: a, kernel: 'm:k', targets: [mi300]}]", "kernels/0/targets/0"),
        ("kernels: [{name: a, kernel: 'm:k', tables: [{file: t.csv}]}]", "kernels/0/tables/0"),
        ("x-anchors: 1", ""),
    ],
)
def test_the_schema_points_at_what_the_reader_refuses(project, text, where):
    errors = Draft7Validator(api.schema()).iter_errors(yaml.safe_load(HEAD + text))
    assert {"/".join(map(str, error.absolute_path)) for error in errors} == {where}
    assert read_manifests([project.write("bad.yaml", HEAD + text)])[1]


@pytest.mark.parametrize("name", sorted(commands.commands))
def test_each_commands_help_has_examples_that_parse(name):
    command = commands.commands[name]
    shown = command.get_help(command.context_class(command)).partition("Examples:")[2]
    examples = re.findall(rf"build-farm {name}\b([^>)\n]*)", shown)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))
