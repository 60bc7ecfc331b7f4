"""A cubin that is taken as a plain file launches as it does from the release that built it."""

import pytest

import build_farm
from build_farm import api

pytestmark = pytest.mark.gpu


def test_an_exported_cubin_launches_from_its_elf(torch, gpu_store, tmp_path):
    shard = next(
        s
        for s in api.export("serving:gpu", tmp_path, store=gpu_store).shards
        if s.target == "sm_90" and s.kernel.name == "rms_norm_kernel"
    )
    built = next(v.built for v in shard.variants if v.origins[0].config["BLOCK"] == 1024)
    entry = f"{{name: norm, objects: {built.digest[7:]}.cubin, dynamic_lds_bytes: {built.launch.dynamic_lds_bytes}}}"
    (tmp_path / "files.yaml").write_text(f"version: 1\nname: files\ntargets: [sm_90]\nkernels: [{entry}]\n")
    assert not api.build(tmp_path / "files.yaml", store=tmp_path / "store").failures

    x, gain = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((37, 1024), (1024,)))
    out = torch.zeros_like(x)
    # Triton's two hidden pointers are arguments like any other here.
    build_farm.open_release("files", tmp_path / "store").kernel("norm")[37](x, gain, out, 1024, 1024, 1e-6, None, None)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [1024], gain, 1e-6))
