"""The project as its users get it: from a wheel, from a git URL, and without its build dependencies."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support import servers, vendor_triton
from tests.support.project import REPOSITORY, SCALE, SCALE_ENTRY

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(REPOSITORY / "build_farm", folder / "build_farm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, clone)
    return next(folder.glob("*.whl"))


def install(folder, source, dependencies):
    """A new environment. To avoid a download, the dependencies are links to those that run this test."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", source)
    link(folder, dependencies)
    return folder / "bin"


def link(folder, dependencies):
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for name in dependencies:
        package = distribution(name)
        for top in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_builds(project, tmp_path, wheel, clone, source):
    requirements = [line for line in distribution("build-farm").requires if "extra" not in line]
    names = [line.replace("<", ">").partition(">")[0] for line in requirements]
    scripts = install(tmp_path / "env", wheel if source == "wheel" else f"git+file://{clone}", names)
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY, targets="gfx950, sm_90")
    assert "4 built" in run(scripts / "build-farm", "build", "demo.yaml", cwd=project.folder, env={})


def test_the_documented_install_builds_with_a_vendors_triton(project, tmp_path, wheel):
    guide = (REPOSITORY / "docs/guides/deploying.md").read_text()
    commands = re.search(r"## Build with a vendor's Triton.*?```sh(.*?)```", guide, re.DOTALL)[1]
    assert "--no-deps" in commands
    scripts = install(tmp_path / "env", wheel, re.findall(r"'(\w+)>=", commands))
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    vendor_triton.install(site, label="+rocm7.2", patched=True, backends=["amd"])
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY, targets="gfx950")
    assert "2 built" in run(scripts / "build-farm", "build", "demo.yaml", cwd=project.folder, env={})
    assert "+rocm7.2" in run(scripts / "build-farm", "show", "demo", cwd=project.folder, env={})
    project.manifest(SCALE_ENTRY, targets="sm_90")
    refused = subprocess.run([scripts / "build-farm", "plan", "demo.yaml"], cwd=project.folder, capture_output=True)
    assert (refused.returncode, b"+rocm7.2 does not support sm_90" in refused.stderr) == (2, True)


def test_a_light_install_verifies_and_launches_and_says_that_it_cannot_build(built, tmp_path, wheel, hip):
    scripts = install(tmp_path / "env", wheel, ["click", "msgspec", "zstandard"])
    assert "executor in C" in run(scripts / "build-farm", "doctor", cwd=built.folder)
    assert "all intact" in run(scripts / "build-farm", "verify", cwd=built.folder)
    launch = """
import types, build_farm
array = types.SimpleNamespace(__cuda_array_interface__={"data": (16, False), "typestr": "<f4", "shape": (5,)})
build_farm.open_release("demo").kernel("scale", BLOCK=64)[(1,)](array, 5)
"""
    run(scripts / "python", "-I", "-c", launch, cwd=built.folder)
    assert len(hip.launches()) == 1
    with servers.static_files(built.store) as url:
        fetch = [scripts / "build-farm", "fetch", "demo", "--from", url, "--store", tmp_path / "site"]
        refused = subprocess.run(fetch, capture_output=True)
        assert (refused.returncode, b"need `urllib3`, which is not installed" in refused.stderr) == (2, True)
        link(tmp_path / "env", ["urllib3"])
        assert "4 code objects moved" in run(*fetch)
    for_building = re.search(r"# Building\.(.*?)\"triton", (REPOSITORY / "pyproject.toml").read_text(), re.DOTALL)[1]
    remedy = "pip install " + " ".join(re.findall(r'"(\w+)>=', for_building))
    for command in ("build", "plan", "reproduce"):
        refused = subprocess.run([scripts / "build-farm", command, "demo.yaml"], cwd=built.folder, capture_output=True)
        assert (refused.returncode, b"this install cannot build" in refused.stderr) == (2, True)
        assert remedy in refused.stderr.decode()


def test_with_no_c_compiler_the_wheel_is_pure(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "/nowhere/cc")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]
