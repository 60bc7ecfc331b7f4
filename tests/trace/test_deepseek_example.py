"""Whatever is in range is in the release."""

import os

import pytest

from tests.support.project import REPOSITORY

REPLAY = """
import torch, build_farm, example_deepseek as ops
from hypothesis import example, given, settings, strategies as st

def tensor(dtype, *shape):
    return torch.empty(shape, dtype=dtype)  # Never touched, so it takes no memory.

@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(1, 8192), st.sampled_from([(2112, 7168), (7168, 16384), (24576, 1536), (6144, 1536)]))
@example(1, (2112, 7168))
@example(8192, (24576, 1536))
def replay(M, shape):
    N, K = shape
    ops.router(tensor(torch.bfloat16, M, 7168), tensor(torch.bfloat16, 256, 7168))
    scales = tensor(torch.float32, M), tensor(torch.float32, N)
    ops.projection(tensor(torch.int8, M, K), tensor(torch.int8, N, K), *scales)
    ops.per_head(tensor(torch.bfloat16, 128, M, 128), tensor(torch.bfloat16, 128, 512, 128))

replay()
print(build_farm.counts().hits)
"""


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.slow
def test_any_batch_in_range_is_served_exactly(project, hip, target):
    project.run("build", REPOSITORY / "manifests/models/deepseek_r1.yaml", "--target", target, "--tag", "t")
    path = os.pathsep.join([str(REPOSITORY / "manifests/kernels"), os.environ.get("PYTHONPATH", "")])
    done = project.served(REPLAY, "--exact", refs=["deepseek-r1:t"], env={"STAND_IN_ARCH": target, "PYTHONPATH": path})
    assert int(done.stdout) == len(hip.calls("launch")) >= 900
