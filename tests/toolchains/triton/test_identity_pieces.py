"""Every piece of the differential test, by its identity alone. That needs no compile, so it can try them all."""

import builtins
import importlib
import math
import os
import random
import sys
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import triton.language as tl

from build_farm.toolchains.triton.identity import identify
from tests.differential.generator import compose
from tests.differential.templates import CARRIERS, FILES, LAYERS, VALUES, VARIABLES
from tests.support.project import Project

pytestmark = pytest.mark.triton
PROGRAMS = {name: [name, "constexpr_function"] for name in FILES | VARIABLES | VALUES}
PROGRAMS |= {name: ["literal", name, "constexpr_function"] for name in LAYERS}
PROGRAMS |= {name: ["literal", name] for name in CARRIERS}
WITH_GAPS = {name for name in FILES | VARIABLES if name not in ("file at import", "variable at import")}
WITH_GAPS |= {"context variable", "thread local", "docstring", "globals()", "sys.modules", "annotation", "exec", "memo"}
WITH_GAPS |= {"registered subclass", "singledispatch", "cached_property", "defaultdict", "weak reference"}
WITH_GAPS |= {"whole module", "import_module"}


@contextmanager
def imported(sources):
    """Yield the program's module, from a folder of its own, and the identity of its kernel and its argument."""
    with ExitStack() as stack:
        project = Project(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(mock.patch.object(sys, "path", [str(project.folder), *sys.path]))
        for name, text in sources.items():
            if name.startswith("$"):
                os.environ[name[1:]] = text
            else:
                project.write(name, text)
                stack.callback(sys.modules.pop, name.removesuffix(".py"), None)
        module = importlib.import_module("k0")
        yield module, identify((module.k0, module.ARGUMENT) if module.ARGUMENT is not None else module.k0)


def digest(sources):
    with imported(sources) as (_, identity):
        return identity.digest


@pytest.fixture(autouse=True)
def _undo_additions():
    namespaces = [(namespace, set(namespace)) for namespace in (os.environ, vars(builtins), vars(math), vars(tl))]
    yield
    for namespace, names in namespaces:
        for name in set(namespace) - names:
            del namespace[name]


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_edit_changes_the_digest_or_lies_behind_a_gap_and_a_mutation_is_noticed(name):
    remarked = compose("k0", "comment", PROGRAMS[name], random.Random(0))
    with imported(remarked.before) as (_, original):
        assert original.holds()
    assert bool(original.gaps) == (name in WITH_GAPS)
    assert digest(remarked.after) == original.digest
    cases = (
        compose("k0", kind, PROGRAMS[name], random.Random(seed)) for kind in ("source", "mutation") for seed in range(9)
    )
    for case in {str(case.after): case for case in cases if case}.values():
        assert original.gaps or digest(case.after) != original.digest
        if case.live_edit:
            with imported(case.before) as (module, identity):
                exec(case.live_edit, vars(module))
                assert not identity.holds(), case.live_edit
