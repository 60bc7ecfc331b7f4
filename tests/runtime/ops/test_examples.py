import pytest
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.project import REPOSITORY


@pytest.mark.xfail(
    not hasattr(InterpreterBuilder, "create_dot_scaled"), reason="this interpreter has no scaled dot", strict=True
)
@pytest.mark.slow
def test_each_example_computes_what_torch_does_when_its_launch_is_interpreted(project, hip, monkeypatch):
    monkeypatch.setenv("STAND_IN_ARCH", "gfx950")
    project.run("build", REPOSITORY / "manifests/ops.yaml", "--target", "gfx950", "--tag", "t")
    forms = ["a16w16-fp16", "a16w16-fp16-bias", "batched", "bpreshuffle-fp16", "a4w4"]
    env = {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'manifests/kernels'}"}
    checked = project.run(*forms, program=["-m", "tests.support.interpreted_ops"], env=env).stdout.splitlines()
    assert checked == [f"{form} {M}" for form in forms for M in (1, 37, 256)]
