"""What was stored under an earlier release opens whole. Never write these files again."""

from pathlib import Path

import build_farm
from build_farm import api
from tests.support.tensors import Tensor

HERE = Path(__file__).parent


def test_a_signed_bundle_of_format_1_is_fetched_and_launched(tmp_path, hip):
    """It holds manifests/serving.yaml for gfx942."""
    fetched = api.fetch("serving:v1", HERE / "format-1.tar", store=tmp_path / "store", trust=HERE / "format-1.pub")
    found = api.verify(store=tmp_path / "store")
    assert (found.objects, found.damage) == (fetched.moved, ()) and fetched.moved > 10
    kernel = build_farm.open_release("serving:v1", tmp_path / "store").kernel("rms_norm", BLOCK=1024)
    kernel[(3,)](*(Tensor(dtype="bfloat16") for _ in range(3)), 1024, 1024, 1e-6)
    assert [launch["symbol"] for launch in hip.launches()] == ["rms_norm_kernel"]
