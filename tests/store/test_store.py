import hashlib
import json
import os
import random
import struct
import subprocess
import sys

import pytest

import build_farm
from build_farm import api
from tests.support.tensors import Tensor


def pack_of(project, target):
    layout = json.loads(next((project.store / "layouts").iterdir()).read_text())
    return project.store / "packs" / layout["packs"][target][0]


def launch_both(project):
    release = build_farm.open_release("demo", project.store)
    for block in (64, 128):
        release.kernel("scale", BLOCK=block)[(1,)](Tensor(), 5)


def test_export_writes_the_objects_under_their_digests_with_launch_data(built):
    built.run("export", "demo", "--to", "out")
    described = json.loads((built.folder / "out/launch.json").read_text())["variants"]
    assert {v["digest"] for v in described} == {v["digest"] for v in built.report["variants"]}
    for variant in described:
        digest = hashlib.sha256((built.folder / "out" / variant["file"]).read_bytes()).hexdigest()
        assert variant["file"] == f"{digest}.{'cubin' if variant['target'] == 'sm_90' else 'hsaco'}"
        assert (variant["launch"]["symbol"], variant["launch"]["offsets"]) == ("scale", [0, 8, 16, 24])


def test_any_flipped_bit_or_cut_is_found_and_never_reaches_the_driver(built, hip):
    rng = random.Random(7)
    files = [pack_of(built, "gfx942"), *built.store.glob("releases/*"), *built.store.glob("layouts/*")]
    files.append(built.store / "refs/demo/_")
    intact, refused = {v["digest"] for v in built.report["variants"]}, 0
    for _ in range(300):
        path = rng.choice(files)
        original = path.read_bytes()
        at = rng.randrange(len(original))
        flipped = original[:at] + bytes([original[at] ^ 1 << rng.randrange(8)]) + original[at + 1 :]
        path.write_bytes(rng.choice([flipped, flipped, original[:at]]))
        try:
            launch_both(built)
        except build_farm.StoreError:
            refused += 1
        try:
            assert api.verify(store=built.store).damage, (path, at)
        except build_farm.NewerFormatError:
            assert b'"format":1' not in path.read_bytes()
        path.write_bytes(original)
    assert refused > 200
    assert {launch["digest"] for launch in hip.launches()} <= intact
    assert len(hip.calls("load")) == len(hip.launches())


def test_damage_is_refused_with_its_digest_and_a_build_repairs_it(built, hip):
    pack = pack_of(built, "gfx942")
    data = bytearray(pack.read_bytes())
    data[-4 - 3 * 48 - 200] ^= 1
    pack.write_bytes(data)
    with pytest.raises(
        build_farm.DamagedStoreError, match=r"sha256:\w{64} (in|cannot be read:) packs/\w{64} is damaged"
    ):
        launch_both(built)
    assert "scale on gfx942" in built.run("verify", expect=3).stdout
    built.run("export", "demo", "--to", "out", expect=3)
    again = built.build()
    assert (again["compiled"], again["releases"]) == (2, built.report["releases"])
    built.run("verify")


def test_a_damaged_cache_costs_a_compile_and_nothing_more(built):
    for segment in built.store.glob("cache/*/*"):
        segment.write_bytes(segment.read_bytes()[:-3])
    again = built.build(env={"XDG_CACHE_HOME": str(built.folder / "another-machine")})
    assert (again["compiled"], again["releases"]) == (4, built.report["releases"])
    assert built.build()["compiled"] == 0


@pytest.mark.parametrize("pattern", ["store.json", "refs/demo/_", "layouts/*", "releases/*"])
def test_a_newer_format_is_refused_by_name(built, pattern):
    path = next(built.store.glob(pattern))
    path.write_text('{"format": 3, "shape": "unheard of"}')
    output = built.run("show", "demo", expect=3).stderr
    assert path.name in output and "format version 3" in output and "Upgrade build-farm" in output


def test_a_newer_pack_is_refused_by_name(built):
    old = pack_of(built, "gfx942")
    data = b"BFARMPAK" + struct.pack("<I", 2) + old.read_bytes()[12:]
    new = old.rename(old.with_name(hashlib.sha256(data).hexdigest()))
    new.write_bytes(data)
    built.edit(next(built.store.glob("layouts/*")), old.name, new.name)
    assert f"packs/{new.name} has format version 2" in built.run("show", "demo", expect=3).stderr


def test_a_store_may_hold_only_some_targets(built, hip):
    pack_of(built, "gfx942").unlink()
    path = next(built.store.glob("layouts/*"))
    layout = json.loads(path.read_text())
    del layout["packs"]["gfx942"]
    path.write_text(json.dumps(layout))
    assert built.json("verify")["objects"] == 2
    assert "gfx942 (not in this store)" in built.run("show", "demo").stdout
    with pytest.raises(build_farm.WrongDeviceError, match="only for sm_90"):
        launch_both(built)


def test_an_edit_packs_only_what_is_new_and_the_old_release_stays_whole(built):
    packs = set(built.store.glob("packs/*"))
    built.edit("demo.yaml", "[64, 128]", "[64, 128, 256]")
    assert built.build()["compiled"] == 2
    added = set(built.store.glob("packs/*")) - packs
    assert [struct.unpack("<I", path.read_bytes()[-4:]) for path in added] == [(2,), (2,)]  # A shard and an object.
    assert len(built.json("show", built.report["releases"]["demo"])["variants"]) == 4
    assert built.json("verify") == {"releases": 2, "objects": 6, "damage": []}
    assert not list(built.store.glob("staged/*"))


def test_the_store_is_valid_after_every_write_of_a_build(built, monkeypatch):
    """Each write is one rename, so these are all the states in which a kill can leave it."""
    replace, states = os.replace, []

    def checked(source, destination):
        replace(source, destination)
        states.append(api.verify(store=built.store).damage)

    built.edit("ops.py", "* 2", "* 3")
    monkeypatch.setattr(os, "replace", checked)
    assert not api.build(built.folder / "demo.yaml", store=built.store, tag="next", jobs=1).failures
    assert len(states) > 10 and not any(states)


def test_the_loader_imports_no_results_no_writer_and_no_network_client():
    script = "import sys, build_farm; build_farm.open_release; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "build_farm.store.releases" in modules
    assert not modules & {"build_farm.model.results", "build_farm.store.pack_writer", "urllib3", "boto3", "tarfile"}
