"""A release is served by the sources of the compiler that built it, whatever they are called."""

import pytest
import triton

from tests.support import vendor_triton

pytestmark = pytest.mark.triton

LAUNCH = """
import build_farm, ops, torch
try:
    ops.scale[(1,)](torch.zeros(17), 17, BLOCK=64)
except build_farm.StaleKernelError as error:
    print(error)
"""


def vendor(tmp_path, **options):
    return {"PYTHONPATH": str(vendor_triton.install(tmp_path / "vendor", **options))}


def test_a_version_label_does_not_make_the_same_sources_stale(built, hip, tmp_path):
    env = vendor(tmp_path, label="+rocm7.2.git1234")
    assert built.served(LAUNCH, "--exact", env=env).stdout == ""
    assert len(hip.launches()) == 1
    assert built.json("preflight", "demo", "--python-path", ".", env=env)["ok"]


def test_a_fork_with_the_same_version_is_stale_and_a_mixed_folder_is_named(built, hip, tmp_path):
    env = vendor(tmp_path, patched=True)
    vendor_triton.register(tmp_path / "vendor", "pytorch_triton", "3.7.1")
    said = built.served(LAUNCH, env=env).stdout
    assert f"this is {triton.__version__} with other Python sources (pytorch-triton 3.7.1, triton-rocm " in said
    assert not hip.launches()
    findings = built.json("preflight", "demo", "--python-path", ".", env=env, expect=1)["findings"]
    (finding,) = (item for item in findings if item["status"] == "mismatch")
    assert (
        "other Python sources" in finding["detail"] and "pip uninstall pytorch-triton triton-rocm" in finding["detail"]
    )
    (warning,) = built.json("plan", "demo.yaml", env=env)["warnings"]
    assert warning["code"] == "conflict" and "pip uninstall pytorch-triton triton-rocm" in warning["remedy"]


def test_an_unsupported_triton_is_named_by_a_build_and_by_serving(built, hip, tmp_path):
    env = vendor(tmp_path)
    first = tmp_path / "vendor/triton/__init__.py"
    first.write_text(first.read_text().replace(triton.__version__, "3.5.1"))
    said = "unsupported triton 3.5.1; build-farm supports 3.6 to 3.9"
    assert said in built.run("plan", "demo.yaml", env=env, expect=2).stderr
    script = "import build_farm\ntry:\n    import triton\nexcept build_farm.UsageError as error:\n    print(error)"
    assert said in built.served(script, env=env).stdout
