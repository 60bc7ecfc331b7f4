"""The text of a starter manifest."""

import sys
from collections.abc import Iterator, Mapping, Sequence

import yaml

from build_farm.toolchains.common.guesses import Guess, HostFunction

SCHEMA_FILE = "build-farm.schema.json"
_WIDTH = 120
_MAX_HOSTS = 40
_ADVICE = """\
# The types and constexprs below are guesses from each kernel's source. Each guess compiles, but it serves only
# launches that have just these types and values: change them to yours, or trace the host function with `call`."""
_HOSTS = """\
  # A `call` entry runs host code over shapes, and builds exactly what it launches. Give each argument: a tensor such
  # as "bf16[M, K]", a number, or null."""


def head_lines(name: str, targets: Sequence[str], python_path: Sequence[str]) -> Iterator[str]:
    yield from (f"# yaml-language-server: $schema={SCHEMA_FILE}", _ADVICE, "version: 1")
    yield from (f"name: {_flow(name)}", f"targets: {_flow(list(targets))}")
    if python_path:
        yield f"python_path: {_flow(list(python_path))}"
    yield from ("generalize: true  # Also build variants that serve any shape and alignment.", "kernels:")


def entry_lines(guess: Guess, only_on: Sequence[str] = ()) -> Iterator[str]:
    yield from (f"  - name: {_flow(guess.name)}", f"    kernel: {_flow(guess.place)}")
    if only_on:
        yield f"    targets: {_flow(list(only_on))}"
    yield from _mapping("signature", guess.signature)
    yield from _mapping("matrix", {name: [value] for name, value in guess.config.items()})


def host_lines(hosts: Sequence[HostFunction]) -> Iterator[str]:
    if hosts:
        yield from ("", _HOSTS)
    for host in hosts[:_MAX_HOSTS]:
        lines = [f"  - name: {_flow(host.name)}", f"    call: {_flow(host.place)}"]
        lines += _mapping("args", host.arguments)
        yield from ("  #", *commented([*lines, "    shapes: {M: 1..4096, K: 4096}"]))


def commented(lines: Sequence[str]) -> list[str]:
    """Comment out lines. Line breaks and control characters in a message must not end the comment or break YAML."""
    parts = (part.removeprefix("  ") for line in lines for part in line.splitlines())
    return ["  # " + "".join(c if c.isprintable() else "?" for c in part) for part in parts]


def _mapping(key: str, values: Mapping[str, object]) -> list[str]:
    line = f"    {key}: {_flow(dict(values))}"
    if len(line) <= _WIDTH:
        return [line] if values else []
    return [f"    {key}:", *(f"      {_flow(name)}: {_flow(value)}" for name, value in values.items())]


def _flow(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()[1:-1]
