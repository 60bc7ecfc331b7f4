import pytest

pytestmark = pytest.mark.triton


def mismatches(library, *options, expect=1, **keywords):
    report = library.json("preflight", "demo", *options, expect=expect, **keywords)
    assert report["ok"] == (expect == 0)
    return {item["subject"]: item["detail"] for item in report["findings"] if item["status"] != "ok"}


def test_every_gpu_must_match(library):
    assert list(mismatches(library, env={"STAND_IN_ARCH": "gfx942,gfx950"})) == ["GPU 1"]
    assert "no GPU was found" in mismatches(library, env={"BUILD_FARM_HIP_LIBRARY": "/nowhere.so"})["GPU"]


def test_changed_and_missing_sources_are_named(library):
    library.edit("consts.py", "2", "3")
    library.edit("ops.py", "def scale", "def renamed")
    details = mismatches(library)
    assert list(details) == ["ops:reads", "ops:scale"]
    assert details["ops:reads"].startswith("stale") and "no such kernel" in details["ops:scale"]
    (library.folder / "ops.py").unlink()
    assert "cannot be imported" in mismatches(library)["ops:tuned"]
    assert mismatches(library, "--no-sources", expect=0) == {}


def test_another_triton_is_named(library):
    library.write("other/sitecustomize.py", "import triton\ntriton.__version__ += '+vendor'")
    assert "+vendor; the release was built with" in mismatches(library, "--python-path", "other")["Triton"]
