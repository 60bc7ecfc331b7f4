"""Releases as wheels: written reproducibly, installed by pip, and found by name."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.utils import parse_wheel_filename

import build_farm
from build_farm import StoreError, UntrustedError, UsageError, api
from tests.support import synthetic
from tests.support.project import PRELUDE


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty folder on `sys.path`, with a name that needs quoting. There is no default store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BUILD_FARM_STORE", raising=False)
    monkeypatch.syspath_prepend(folder := tmp_path / "site 50%,@:x")
    return folder


def unpack(site, ref, store, **options):
    for wheel in api.export_wheels(ref, "dist", store=store, **options).wheels:
        with zipfile.ZipFile(wheel.file) as archive:
            archive.extractall(site)


def test_pip_installs_two_targets_side_by_side_and_programs_are_served_by_name(built, tmp_path, hip):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "--python", python, "-q", *arguments], check=True)

    built.run("keygen", "ci")
    built.run("sign", "demo", "--key", "ci.key")
    report = built.json("export", "demo", "--wheel", "--to", "dist", "--wheel-version", "1.4.0")
    assert [wheel["project"] for wheel in report["wheels"]] == ["demo-kernels-gfx942", "demo-kernels-sm-90"]
    built.store.rename(tmp_path / "gone")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, site = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    pip("install", "--no-index", "--find-links", built.folder / "dist", "demo-kernels-gfx942", "demo-kernels-sm-90")
    env = {"PYTHONPATH": str(site), "BUILD_FARM_TRUSTED_KEYS": "ci.pub", "BUILD_FARM_REQUIRE_SIGNED_TAGS": "1"}
    assert built.json("verify", "demo", env=env) == {"releases": 1, "objects": 4, "damage": []}
    pip("uninstall", "--yes", "demo-kernels-sm-90")

    built.write("fake.py", (Path(__file__).parents[1] / "support/tensors.py").read_text())
    launch = "ops.scale[(1,)](Tensor(), 5, BLOCK=64); print(build_farm.counts().hits)"
    assert built.served(PRELUDE + launch, env=env).stdout == "1\n"
    guide = (Path(__file__).parents[2] / "docs/guides/wheels.md").read_text()
    line = guide.partition("```python\n")[2].partition("\n")[0].replace("mylib", "demo")
    built.write("mylib/__init__.py", f"import os, build_farm\n{line}\n")
    assert built.python("import mylib" + PRELUDE + launch, env=env).stdout == "1\n"
    assert len(hip.launches()) == 2


def test_the_bytes_do_not_depend_on_the_stores_history_or_on_when_it_was_signed(site):
    api.keygen("ci")
    for edits in ([], [0], [0, 1]):
        synthetic.release("edited", edits=edits)
    synthetic.release("fresh", edits=[0, 1])
    wheels = []
    for store in ("edited", "fresh"):
        api.sign("demo", key="ci.key", store=store)
        exported = api.export_wheels("demo", f"{store}-dist", store=store).wheels
        wheels.append({Path(wheel.file).name: Path(wheel.file).read_bytes() for wheel in exported})
    assert wheels[0] == wheels[1] and len(wheels[0]) == 2
    assert sorted(path.name for path in Path("fresh-dist").iterdir()) == sorted(wheels[0])
    assert str(parse_wheel_filename(Path(exported[0].file).name)[1]) == exported[0].version


def test_a_release_opens_by_name_tag_and_digest_and_a_store_comes_first(site, monkeypatch):
    digest = synthetic.release("built", tag="prod")
    with pytest.raises(StoreError, match="no installed wheel holds `demo`"):
        build_farm.open_release("demo")
    unpack(site, "demo:prod", "built")
    Path("artifacts").mkdir()
    Path("artifacts/model.pt").touch()
    assert {build_farm.open_release(ref).digest for ref in ("demo", "demo:prod", digest)} == {digest}
    synthetic.release("artifacts", name="other")
    assert api.show("demo").digest == digest
    newer = synthetic.release("artifacts", edits=[0])
    assert (api.show("demo").digest, api.show(digest).digest) == (newer, digest)
    with pytest.raises(build_farm.ReleaseNotFoundError):
        api.show("demo:prod", store="artifacts")
    monkeypatch.setenv("BUILD_FARM_STORE", "unmounted")
    with pytest.raises(StoreError, match="no store at unmounted"):
        api.show("demo")


def test_a_child_finds_the_wheels_of_its_parent_in_any_folders(site, tmp_path, monkeypatch):
    synthetic.release("built")
    unpack(site, "demo", "built", targets=["gfx942"])
    unpack(tmp_path / "second", "demo", "built", targets=["sm_90"])
    monkeypatch.syspath_prepend(tmp_path / "second")
    script = """
from build_farm.api.serve import SESSION, activate_from_environment
activate_from_environment()
print(*sorted({shard.target for shard in SESSION.catalogs[0].held()}))
"""
    said = subprocess.check_output([sys.executable, "-c", script], env=api.environment("demo"), cwd="/")
    assert said == b"gfx942 sm_90\n"


def test_wheels_of_different_releases_and_an_unsigned_one_are_refused(site):
    synthetic.release("built")
    unpack(site, "demo", "built", targets=["gfx942"])
    api.keygen("ci")
    with pytest.raises(UntrustedError, match="not signed"):
        build_farm.open_release("demo", trust="ci.pub")
    synthetic.release("built", edits=[0])
    unpack(site, "demo", "built", targets=["sm_90"])
    with pytest.raises(StoreError, match=r"different releases: .*gfx942 has sha256:.*sm_90 has sha256:"):
        build_farm.open_release("demo")


def test_an_invalid_export_is_refused_and_writes_nothing(site):
    synthetic.release("built")
    for options, cause in (
        ({"targets": ["gfx950"]}, "not for gfx950"),
        ({"version": "v1.0"}, "invalid --wheel-version"),
        ({"version": "1.0\nName: other"}, "invalid --wheel-version"),
        ({"version": ""}, "invalid --wheel-version"),
    ):
        with pytest.raises(UsageError, match=cause):
            api.export_wheels("demo", "dist", store="built", **options)
    assert not Path("dist").exists()
    with pytest.raises(UsageError, match="cannot export to"):
        api.export_wheels("demo", "built/store.json", store="built")
