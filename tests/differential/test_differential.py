import pytest

from tests.differential.batch import check
from tests.differential.generator import KINDS, generate

pytestmark = pytest.mark.triton


def test_after_an_edit_we_build_and_serve_what_the_jit_compiles_or_refuse(tmp_path, hip_library):
    cases = [generate(0, number, kind) for number, kind in enumerate([*KINDS, *KINDS, *["source"] * 4])]
    cases.append(generate(1, 1373))  # A running program changes what a helper under `torch.*` reads.
    tally = check(cases, tmp_path, hip_library)
    assert tally.findings == []
    assert tally.counts["edits that changed the binary"] >= 10
    assert tally.counts["exact hits"] >= len(cases) + 2
