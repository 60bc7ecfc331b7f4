"""The manifests for vLLM and SGLang are valid, as far as can be told without those libraries."""

import ast

import pytest

from build_farm.manifest.reader import read_manifests
from tests.support.project import REPOSITORY

FOLDER = REPOSITORY / "manifests/servers"


def parameters_of(module, function):
    tree = ast.parse((FOLDER / f"{module}.py").read_text())
    (found,) = (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == function)
    return {argument.arg for argument in found.args.args}


@pytest.mark.parametrize("library", ["vllm", "sglang"])
def test_each_entry_names_the_library_or_a_function_that_takes_its_arguments(library):
    (manifest,), problems = read_manifests([FOLDER / f"{library}.yaml"])
    assert not problems
    ours = [entry for entry in manifest.entries if not entry.kernel.startswith(f"{library}.")]
    assert ours
    for entry in ours:
        for given in [entry.call.named] if entry.call.named else entry.call.shapes:
            assert set(given) == parameters_of(*entry.kernel.split(":")), entry.name
