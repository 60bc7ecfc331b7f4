"""These tests need an NVIDIA GPU of compute capability 9.0.

To prove that the GPU's machine compiles nothing, build the store on another and name it in
BUILD_FARM_GPU_TEST_STORE; docs/internals/development.md has the command. Otherwise it is built here.
"""

import os

import pytest

from build_farm import api
from tests.support.project import REPOSITORY

MANIFESTS = [
    REPOSITORY / path
    for path in ("manifests", "tests/support", "manifests/models/liger.yaml", "manifests/cpp", "benchmarks")
]


@pytest.fixture(scope="session", autouse=True)
def torch():
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    return torch


@pytest.fixture(scope="session")
def gpu_store(torch, tmp_path_factory):
    if store := os.environ.get("BUILD_FARM_GPU_TEST_STORE"):
        return os.path.abspath(store)
    store = tmp_path_factory.mktemp("store")
    assert not api.build(MANIFESTS, store=store, targets=["sm_90"], tag="gpu").failures
    return store


@pytest.fixture(autouse=True)
def _kernels_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "manifests/kernels")
    monkeypatch.syspath_prepend(REPOSITORY / "tests/support")


@pytest.fixture(autouse=True)
def _default_ptxas(monkeypatch):
    """torch.compile points this at torch's own ptxas, and later tests' programs would inherit that setting."""
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
