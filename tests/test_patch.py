import sys
from types import ModuleType

import pytest

from build_farm._patch import SUPPORTED, is_supported, patch, private
from build_farm.model.errors import UsageError


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("flydsl")
    module.__version__ = "0.9.1"
    module.Jit = type("Jit", (), {"__module__": "flydsl.compiler", "_cache": "theirs"})
    monkeypatch.setitem(sys.modules, "flydsl", module)
    return module


def test_a_patch_returns_the_original_and_a_path_may_cross_submodules(library):
    assert (patch(library.Jit, "_cache", "ours"), private(library, "Jit._cache")) == ("theirs", "ours")
    assert private(__import__("xml"), "dom.pulldom.START_ELEMENT") == "START_ELEMENT"


def test_a_missing_name_is_reported_with_the_supported_versions_and_is_not_created(library):
    jit = "flydsl.compiler.Jit"
    for owner, place in ((library, "flydsl"), (library.Jit, jit), (library.Jit(), jit)):
        with pytest.raises(UsageError) as raised:
            patch(owner, "_gone", None)
        supported = " to ".join(SUPPORTED["flydsl"])
        expected = f"unsupported flydsl 0.9.1: `{place}._gone` not found; build-farm supports {supported}"
        assert (str(raised.value), hasattr(owner, "_gone")) == (expected, False)


@pytest.mark.parametrize(
    ("version", "expected"), [("0.2.9", False), ("0.3.1", True), ("0.5.7+a", True), ("0.40", False)]
)
def test_versions_are_compared_as_numbers(library, version, expected):
    library.__version__ = version
    assert is_supported(library) is expected


@pytest.mark.flydsl
@pytest.mark.parametrize(
    ("module", "name"),
    [("torch.overrides", "_get_current_function_mode_stack"), ("flydsl.compiler.jit_function", "_compile_impl")],
)
@pytest.mark.slow
def test_a_build_reports_a_missing_name_as_a_problem_of_the_entry(project, module, name):
    # The submodule finishes importing first, so the name is gone before the build patches its package.
    project.write(
        "strip.py",
        f"""
        import sys
        from build_farm.toolchains.common.import_hooks import when_imported
        when_imported("{module}", lambda: delattr(sys.modules["{module}"], "{name}"))
        """,
    )
    project.write("ops.py", "import flydsl.compiler\ndef host(): pass")
    project.manifest('- {name: host, call: "ops:host"}', top="setup: [strip]\n")
    output = project.run("build", "demo.yaml", expect=2)
    text = output.stdout + output.stderr
    assert f"demo.yaml:7  unsupported {module.partition('.')[0]} " in text and "Traceback" not in text
    assert f"{module}.{name}` not found; build-farm supports" in text
