import pytest

from build_farm.model.targets import TARGETS
from build_farm.model.targets.products import architecture_of, target_hint


@pytest.mark.parametrize(
    "name", ["sm_87", "sm_91", "sm_110", "sm_130", "gfx90", "gfx908", "gfx940", "gfx1011", "gfx1102", "gfx1251"]
)
def test_a_hint_never_suggests_another_architecture(name):
    assert target_hint(name, TARGETS).startswith("use one of: gfx90a, ")


def test_a_hint_never_suggests_another_built_in_target():
    for name in TARGETS:
        assert "did you mean" not in target_hint(name, TARGETS.keys() - {name})
    assert target_hint("H100", ["sm_80"]) == "use one of: sm_80."


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("gfx924", "gfx942"),
        ("gxf950", "gfx950"),
        ("sm-89", "sm_89"),
        ("gfx1250_strict", "gfx1250-strict"),
        ("mi300x", "gfx942"),
        ("H200", "sm_90"),
    ],
)
def test_a_hint_suggests_another_spelling_of_the_same_architecture(text, meant):
    assert target_hint(text, TARGETS) == f"did you mean `{meant}`?"


def test_each_targets_product_has_that_architecture():
    named = [target for target in TARGETS.values() if "gfx" not in target.device_name]
    assert [architecture_of(target.device_name) for target in named] == [target.name for target in named]
    assert architecture_of("AMD_Radeon_Graphics") is None
