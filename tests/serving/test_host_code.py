"""Files of host code: how they are stored, marked, trusted and restored."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from build_farm.model.encoding import digest_of
from tests.support import registries
from tests.support.host_files import FILES, FILES_ENTRY, record_files
from tests.support.project import SCALE, SCALE_ENTRY, Project

RESTORE = """
import json
from build_farm.api.serve import activate_from_environment
from build_farm.serving.host import host_code

activate_from_environment()
folder = host_code.restore(host_code.find("cache", "gfx942"))
files = {str(path.relative_to(folder)): path.read_text() for path in folder.glob("**/[!.]*") if path.is_file()}
print(json.dumps([str(folder), files]))
"""


@pytest.fixture(scope="module")
def _built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("host"))
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY + FILES_ENTRY)
    record_files(project, FILES)
    project.report = project.build()
    return project


@pytest.fixture
def app(_built, project, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return project.copied_from(_built)


def restored(app, *options):
    folder, files = json.loads(app.served(RESTORE, "--allow-host-code", *options).stdout)
    return Path(folder), files


@pytest.mark.slow
def test_show_and_diff_mark_it_and_only_a_changed_file_is_moved(app):
    assert "host code  graphs on gfx942: 3 files, 11 bytes: empty, graphs/a/key" in app.run("show", "demo").stdout
    marks = {variant["name"]: variant["host_code"] for variant in app.json("show", "demo")["variants"]}
    assert marks == {"scale": False, "graphs": True}
    assert digest_of(b"first") in app.run("show", "demo", "graphs").stdout
    app.run("push", "demo", "--to", "remote")
    assert app.build()["compiled"] == 0
    app.run("reproduce", "demo.yaml")

    record_files(app, FILES | {"graphs/b/key": "other"})
    assert "different: graphs on gfx942" in app.run("reproduce", "demo.yaml", expect=1).stdout
    app.build()
    difference = app.run("diff", app.report["releases"]["demo"], "demo").stdout
    assert "graphs on gfx942: host code" in difference and "changed graphs/b/key" in difference
    assert app.json("push", "demo", "--to", "remote")["moved"] == 2  # The file, and the list.


def test_it_travels_through_a_registry_a_bundle_gc_and_a_wheel(app, tmp_path):
    with registries.registry(tmp_path) as host:
        app.run("push", "demo", "--to", remote := registries.new_repository(host))
        shutil.rmtree(app.store)
        app.run("fetch", "demo", "--from", remote)
    app.run("push", "demo", "--to", "demo.tar")
    shutil.rmtree(app.store)
    app.run("fetch", "demo", "--from", "demo.tar")
    app.run("gc", "--keep", "0", "--older-than", "0s")
    assert app.json("verify")["objects"] == 2 + 1 + len(FILES)
    (wheel,) = app.json("export", "demo", "--wheel", "--to", "dist")["wheels"]
    zipfile.ZipFile(app.folder / wheel["file"]).extractall(app.folder / "site")
    (marker,) = (app.folder / "site").rglob("store.json")
    assert restored(app, "--store", marker.parent)[1] == FILES


def test_it_needs_a_trusted_signature_or_the_option(app, hip):
    refused = app.served(RESTORE)
    assert json.loads(refused.stdout)[1] == {} and "--allow-host-code" in refused.stderr
    findings = {item["subject"]: item["status"] for item in app.json("preflight", "demo", expect=1)["findings"]}
    assert [subject for subject, status in findings.items() if status == "mismatch"] == ["host code of graphs"]
    app.run("preflight", "demo", "--allow-host-code")

    app.run("keygen", "ci")
    app.run("sign", "demo", "--key", "ci.key")
    assert json.loads(app.served(RESTORE).stdout)[1] == {}
    assert json.loads(app.served(RESTORE, "--trust", "ci.pub").stdout)[1] == FILES


def test_a_changed_file_is_replaced_and_a_stray_one_removed(app):
    folder, _ = restored(app)
    (folder / "graphs/a/key").write_text("third")
    (folder / "graphs/a/stray").write_text("left behind")
    (folder / "graphs/c").mkdir()
    (folder / "graphs/c/key").write_text("left behind")
    assert restored(app) == (folder, FILES)

    folder.parent.chmod(0o777)
    script = (
        f"import build_farm\ntry:\n    exec({RESTORE!r})\nexcept build_farm.LaunchError as error:\n    print(error)"
    )
    assert "only this user can write" in app.served(script, "--allow-host-code").stdout


def test_ranks_that_start_at_once_share_a_folder_and_keep_each_others_files(app):
    env = {"BUILD_FARM_RELEASE": "demo", "BUILD_FARM_ALLOW_HOST_CODE": "1"}
    script = app.write("rank.py", RESTORE + "import sys\nsys.stdout.flush()\nsys.stdin.read()\n")
    ranks = [app.start(program=[script], env=env, stdin=-1) for _ in range(4)]
    (answer,) = {json.dumps(json.loads(rank.stdout.readline()), sort_keys=True) for rank in ranks}
    folder, files = json.loads(answer)
    assert files == FILES
    Path(folder, "in-use").write_text("x")
    assert restored(app)[1] == FILES | {"in-use": "x"}
    assert [rank.communicate()[1] for rank in ranks] == [""] * 4
