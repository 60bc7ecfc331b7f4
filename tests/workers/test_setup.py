"""Set-up modules, and `env` values that name the target."""

from tests.support.project import SCALE, SCALE_ENTRY

TOP = 'env: {GPU: "{target}/{compute_units}", OTHER: "{json}"}\nsetup: prepare\n'
PREPARE = """
import os, sys, types
sys.modules["native"] = types.SimpleNamespace(said=os.environ["GPU"] + os.environ["OTHER"])
"""
REPORT = "import native, sys\nassert 'flydsl' not in sys.modules\nopen(native.said.replace('/', '-'), 'w').close()\n"


def test_a_set_up_module_runs_first_in_each_targets_env_and_keys_the_cache(project):
    project.write("prepare.py", PREPARE)
    project.kernels(REPORT + SCALE)
    project.manifest(SCALE_ENTRY.replace("64, ", ""), targets="gfx942, gfx950", top=TOP)
    assert project.build()["compiled"] == 2
    assert sorted(path.name for path in project.folder.glob("gfx*")) == ["gfx942-304{json}", "gfx950-256{json}"]
    project.write("prepare.py", PREPARE + "os.environ['TRITON_DEFAULT_FP_FUSION'] = '1'")
    assert project.build("--target", "gfx942")["compiled"] == 1


def test_a_misspelled_placeholder_or_module_is_named(project):
    project.write("prepare.py", "")
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY, top='env: {GPU: "{traget}"}\nsetup: prepar\n')
    placeholder, module = project.problems()
    assert placeholder == "5: unknown placeholder `{traget}` | did you mean `{target}`?"
    assert module.startswith("6: importing `prepar` failed") and "did you mean `prepare`?" in module
