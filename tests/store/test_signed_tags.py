"""Signed moves of refs, and what a writer of the remote who has no key can do with them."""

import json
import subprocess
import time
from pathlib import Path

import pytest

import build_farm
from build_farm import UntrustedError, UsageError, api
from tests.support import synthetic

REF = Path("remote/refs/demo/prod")


@pytest.fixture
def pushed(project, monkeypatch):
    """Two releases that were pushed with a key as `demo:prod`, each with the ref's document. `site` has the second."""
    monkeypatch.chdir(project.folder)
    for name in ("ci", "other"):
        api.keygen(name)
    moves = []
    for number in range(2):
        synthetic.release("built", edits=[0] * number, tag="prod")
        moves.append((api.push("demo:prod", "remote", store="built", key="ci.key").release, REF.read_text()))
    fetch()
    return moves


def fetch(store="site", source="remote", trust="ci.pub", **options):
    return api.fetch("demo:prod", source, store=store, trust=trust, **options)


def edit(**fields):
    REF.write_text(json.dumps(json.loads(REF.read_text()) | fields))


def replayed(old, document):
    REF.write_text(document)


def moved_with_no_key(old, document):
    api.rollback("demo:prod", store="remote")


def stripped(old, document):
    REF.write_text(json.dumps({"format": 1, "release": old}))


def signed_by_another_key(old, document):
    api.tag(old, "demo:prod", store="remote", key="other.key")


def counter_raised(old, document):
    edit(release=old, signed=json.loads(document)["signed"] | {"counter": 2**50})


def release_swapped(old, document):
    edit(release=old, signed=json.loads(REF.read_text())["signed"] | {"release": old})


def copied_from_another_tag(old, document):
    api.tag(old, "demo:lts", store="remote", key="ci.key")
    REF.write_text(REF.with_name("lts").read_text())


@pytest.mark.parametrize(
    ("roll_back", "cause"),
    [
        (replayed, "this is the earlier move"),
        (moved_with_no_key, "a move that no trusted key has signed"),
        (stripped, "a move that no trusted key has signed"),
        (signed_by_another_key, "a move that no trusted key has signed"),
        (counter_raised, "does not match it"),
        (release_swapped, "does not match it"),
        (copied_from_another_tag, "does not match it"),
    ],
)
def test_a_store_refuses_a_rollback_without_the_key_and_copies_nothing(pushed, roll_back, cause):
    before = {path: path.read_bytes() for path in Path("site").rglob("*") if path.is_file()}
    roll_back(*pushed[0])
    with pytest.raises(UntrustedError, match=cause):
        fetch()
    assert {path: path.read_bytes() for path in Path("site").rglob("*") if path.is_file()} == before


def test_a_refusal_exits_with_3_and_a_signed_rollback_is_followed_for_good(pushed, project):
    (old, first), (_, second) = pushed
    command = ["fetch", "demo:prod", "--from", "remote", "--store", "site", "--trust", "ci.pub"]
    REF.write_text(first)
    assert "possible rollback" in project.run(*command, expect=3).stderr
    REF.write_text(second)
    moved = project.json("rollback", "demo:prod", "--store", "remote", "--key", "ci.key")
    assert moved["counter"] > json.loads(second)["signed"]["counter"]
    assert project.run(*command).stdout.endswith(f"signed move {moved['counter']}\ndemo:prod -> {old}\n")
    REF.write_text(second)
    with pytest.raises(UntrustedError, match="earlier move"):
        fetch()


def test_each_remedy_of_a_refusal_works(pushed):
    old, first = pushed[0]
    fetch("second")
    REF.write_text(first)
    api.untag("demo:prod", store="site")
    assert fetch().release == old
    api.tag(old, "demo:prod", store="remote", key="ci.key")
    assert fetch("second").release == old


def test_a_local_rollback_needs_no_key_and_forgets_no_move(pushed):
    (old, first), (new, second) = pushed
    api.fetch(old, "remote", store="site")
    api.tag(old, "demo:prod", store="site")
    assert build_farm.open_release("demo:prod", "site", trust="ci.pub").digest == old
    api.gc(store="site", keep=0, older_than="0")
    REF.write_text(first)
    with pytest.raises(UntrustedError, match="earlier move"):
        fetch()
    REF.write_text(second)
    assert fetch().release == new


def test_a_move_travels_through_mirrors_and_bundles_which_refuse_an_earlier_one_too(pushed):
    counter = fetch("mirror", trust=None).counter
    api.push("demo:prod", "far", store="mirror")
    api.bundle("demo:prod", "new.tar", store="far")
    assert fetch("island", "new.tar", require_signed_tags=True).counter == counter
    REF.write_text(pushed[0][1])
    api.bundle("demo:prod", "old.tar", store="remote")
    for go_back in (lambda: fetch("island", "old.tar"), lambda: api.push("demo:prod", "far", store="old.tar")):
        with pytest.raises(UntrustedError, match="earlier move"):
            go_back()


def test_a_move_that_another_fetch_overtakes_is_refused(pushed):
    class Overtaking:
        def planned(self, size):
            REF.write_text(pushed[1][1])
            fetch("second")

        def moved(self, size):
            pass

    REF.write_text(pushed[0][1])
    with pytest.raises(UntrustedError, match="earlier move"):
        fetch("second", progress=Overtaking())
    assert api.show("demo:prod", store="second").digest == pushed[1][0]


def test_the_counter_rises_after_an_untag_and_when_the_clock_goes_back(pushed, monkeypatch):
    api.untag("demo:prod", store="remote")
    counter = api.tag(pushed[0][0], "demo:prod", store="remote", key="ci.key").counter
    assert fetch().counter == counter
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    assert api.push("demo:prod", "remote", store="built", key="ci.key").counter == counter + 1


def test_unsigned_tags_work_unless_signed_ones_are_required(pushed, monkeypatch):
    stripped(*pushed[0])
    assert fetch("fresh").counter is None
    with pytest.raises(UntrustedError, match="signed tags are required"):
        fetch("fresh", require_signed_tags=True)
    monkeypatch.setenv("BUILD_FARM_REQUIRE_SIGNED_TAGS", "1")
    with pytest.raises(UsageError, match="no key is trusted"):
        build_farm.open_release("demo:prod", "fresh")
    monkeypatch.setenv("BUILD_FARM_TRUSTED_KEYS", "ci.pub")
    with pytest.raises(UntrustedError, match="signed tags are required"):
        build_farm.open_release("demo:prod", "fresh")
    assert build_farm.open_release(pushed[0][0], "fresh").name == "demo"
    api.sign("demo:prod", store="fresh", key="ci.key")
    assert build_farm.open_release("demo:prod", "fresh").digest == pushed[0][0]


def test_sign_adds_a_key_to_the_move_so_that_keys_can_be_rotated(pushed):
    counter = fetch().counter
    api.sign("demo:prod", key="other.key", store="remote")
    for trust in ("ci.pub", "other.pub"):
        assert fetch(trust=trust, require_signed_tags=True).counter == counter


def test_openssl_verifies_a_move_as_the_stored_format_describes_it(pushed):
    move = json.loads(REF.read_text())["signed"]
    Path("statement").write_text(f"build-farm tag\ndemo:prod\n{move['release']}\n{move['counter']}\n")
    Path("signature").write_bytes(bytes.fromhex(*move["signatures"].values()))
    command = "openssl pkeyutl -verify -pubin -inkey ci.pub -rawin -in statement -sigfile signature"
    subprocess.run(command.split(), check=True)
