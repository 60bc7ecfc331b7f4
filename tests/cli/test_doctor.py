"""What an operator can see: the machine with `doctor`, and a release's libraries with `show` and `diff`."""

from tests.support.project import SCALE, SCALE_ENTRY


def problems(project, *options, **keywords):
    findings = project.json("doctor", *options, **keywords)["findings"]
    return {item["subject"]: item["problem"] for item in findings if item["problem"]}


def test_a_sound_machine_is_described(built, hip, hip_library):
    text = built.run("doctor").stdout
    assert f"driver  {hip_library}\nGPU 0   gfx942:sramecc+:xnack-\n" in text
    assert text.endswith("demo    for gfx942, sm_90\nNo problem found.\n")


def test_each_problem_has_a_remedy(built, hip):
    built.write("site/triton/__init__.py", "__version__ = '3.1.0'\n")
    for owner in ("triton-3.1.0", "triton_rocm-3.1.0"):
        built.write(f"site/{owner}.dist-info/RECORD", "triton/__init__.py,,\n")
    found = problems(built, env={"STAND_IN_ARCH": "gfx950", "PYTHONPATH": "site"}, expect=1)
    assert found.keys() == {"triton", "demo"}
    assert "unsupported: install 3.6" in found["triton"] and "pip uninstall triton triton-rocm" in found["triton"]
    assert "it lacks gfx950: add that target" in found["demo"] and "it was built with triton 3." in found["demo"]
    found = problems(built, "--store", "nowhere", env={"BUILD_FARM_HIP_LIBRARY": "none.so"}, expect=1)
    assert "no GPU was found" in found["driver"] and "nowhere" in found["store"]


def test_a_release_names_the_libraries_of_its_kernels(project):
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY)
    project.write("other-2.0.dist-info/RECORD", "others/ops.py,,\n")
    record = project.write("My_Ops-1.0.dist-info/RECORD", "ops.py,sha256=x,1\n")
    project.build("--tag", "old")
    record.parent.rename(project.folder / "My_Ops-1.1+rocm.dist-info")
    assert project.build()["compiled"] == 0
    assert project.json("show", "demo:old")["libraries"] == {"my-ops": "1.0"}
    assert "libraries  my-ops 1.1+rocm\n" in project.run("show", "demo").stdout
    assert "library: my-ops 1.0 -> 1.1+rocm\n" in project.run("diff", "demo:old", "demo").stdout
