"""Tags, rollback and gc."""

import os
import threading
import time

import pytest

import build_farm
from build_farm import DamagedStoreError, ReleaseNotFoundError, UsageError, api
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.registry import open_storage
from build_farm.store.claims import Claim
from tests.support import synthetic
from tests.support.servers import on_both_servers
from tests.support.tensors import Tensor


def versions(store, count):
    return [synthetic.release(store, edits=[0] * number) for number in range(count)]


def files(store):
    return {path for path in store.rglob("*") if path.is_file()}


def empty(store):
    return api.gc(store=store, keep=0, older_than="0")


@on_both_servers
@pytest.mark.slow
def test_tags_are_set_listed_and_rolled_back_and_gc_keeps_what_that_needs(tmp_path, bucket, project):
    digests = []
    for number in range(4):
        digests.append(synthetic.release(tmp_path / "ci", edits=[0] * number))
        api.push("demo", bucket, store=tmp_path / "ci")
    project.run("tag", digests[0], "demo:lts", "--store", bucket)
    assert project.json("tags", "--store", bucket)["tags"] == [
        {"ref": "demo", "release": digests[3], "history": digests[2::-1]},
        {"ref": "demo:lts", "release": digests[0], "history": []},
    ]
    assert project.json("gc", "--keep", "1", "--older-than", "0", "--store", bucket)["releases"] == [digests[1]]
    assert project.run("rollback", "demo", "--store", bucket).stdout == f"demo -> {digests[2]}\n"
    with pytest.raises(ReleaseNotFoundError, match="no longer in this store"):
        api.rollback("demo", store=bucket)
    api.untag("demo:lts", store=bucket)
    assert set(empty(bucket).releases) == {digests[0], digests[3]}
    result = api.verify(store=bucket)
    assert (result.releases, result.damage, open_storage(bucket).scan("claims")) == (1, (), {})


def test_an_invalid_tag_is_refused(tmp_path):
    (digest,) = versions(tmp_path, 1)
    for wrong, cause in (
        (lambda: api.tag("demo", "other:x", store=tmp_path), "a release of `demo`"),
        (lambda: api.tag("demo", digest, store=tmp_path), "never moves"),
        (lambda: api.rollback("demo", store=tmp_path), "no other release"),
        (lambda: api.untag("demo:x", store=tmp_path), "has no release"),
        (lambda: api.gc(store=tmp_path, older_than="7"), "as in 7d"),
    ):
        with pytest.raises(UsageError, match=cause):
            wrong()


def test_gc_keeps_new_and_unknown_files_and_a_dry_run_changes_nothing(tmp_path):
    digests = versions(tmp_path, 6)
    (tmp_path / "packs/notes.txt").write_text("not ours")
    before = files(tmp_path)
    assert api.gc(store=tmp_path, keep=0).files == ()
    for path in before:
        os.utime(path, (0, time.time() - 8 * 86_400))
    assert api.gc(store=tmp_path, older_than="2w").files == ()
    dry_run = api.gc(store=tmp_path, older_than="7d", dry_run=True)
    assert (set(dry_run.releases), dry_run.kept, files(tmp_path)) == (set(digests[:2]), 4, before)
    assert api.gc(store=tmp_path, older_than="7d").files == dry_run.files
    assert before - files(tmp_path) == {tmp_path / name for name in dry_run.files}
    assert any(name.startswith("packs/") for name in dry_run.files) and not api.verify(store=tmp_path).damage


def test_gc_removes_nothing_where_it_cannot_tell_what_is_needed(tmp_path):
    digests = versions(tmp_path, 2)
    (tmp_path / f"layouts/{digests[1][7:]}.json").write_text("{")
    before = files(tmp_path)
    with pytest.raises(DamagedStoreError, match="gc removed nothing"):
        empty(tmp_path)
    assert files(tmp_path) == before


def test_gc_keeps_the_build_cache_of_what_stays_and_a_server_outlives_its_release(built, hip):
    assert empty(built.store).files == ()
    serving = build_farm.open_release("demo", built.store)
    api.untag("demo", store=built.store)
    empty(built.store)
    assert files(built.store) == {built.store / "store.json"}
    serving.kernel("scale", BLOCK=64)[(1,)](Tensor(), 5)
    assert len(hip.launches()) == 1


@pytest.mark.parametrize("writer", ["push", "tag"])
def test_a_whole_gc_between_any_two_writes_of_another_command_harms_neither(tmp_path, monkeypatch, writer):
    """The command brings back a release that is garbage when it starts."""
    write, sweeping, rounds = Directory.write, [], []
    first = synthetic.release(tmp_path / "ci")

    def interleaved(storage, name, data, **options):
        if not sweeping and storage.address == str(remote):
            sweeping.append(True)
            if len(writes) >= start:
                empty(remote)
            writes.append(name)
            sweeping.clear()
        write(storage, name, data, **options)

    for start in range(1, 6):
        remote, writes = tmp_path / f"remote{start}", []
        versions(remote, 2)
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "write", interleaved)
            try:
                api.push("demo", remote, store=tmp_path / "ci") if writer == "push" else api.tag(
                    first, "demo", store=remote
                )
            except ReleaseNotFoundError:
                assert (writer, start) == ("tag", 1)  # gc came first, and the ref stays as it was.
            else:
                assert api.show("demo", store=remote).digest == first
        assert not api.verify(store=remote).damage
        rounds.append(len(writes) > start)
    assert rounds[0] and not rounds[-1]


def test_a_push_that_starts_while_gc_is_deleting_waits_and_sends_the_packs_again(tmp_path, monkeypatch):
    remote, delete, pushes = tmp_path / "remote", Directory.delete, []
    synthetic.release(remote, edits=[0, 1])
    first = synthetic.release(tmp_path / "ci")
    api.push(first, remote, store=tmp_path / "ci")
    push = threading.Thread(target=lambda: pushes.append(api.push("demo", remote, store=tmp_path / "ci")))

    def slow(storage, name):
        if name.startswith("releases/"):
            push.start()
            push.join(1)
        delete(storage, name)

    monkeypatch.setattr(Directory, "delete", slow)
    assert empty(remote).releases == (first,)
    push.join()
    assert pushes[0].moved == 12 and not api.verify(store=remote).damage


def test_a_push_rechecks_what_it_reuses_before_it_moves_the_ref(tmp_path, monkeypatch):
    remote, keep, lost = tmp_path / "remote", Claim.keep, []
    synthetic.release(remote)
    synthetic.release(tmp_path / "ci", edits=[0])

    def expiring(claim, names):
        names = list(names)
        if any(name.startswith("releases/") for name in names) and not lost:
            lost.extend(path.unlink() for path in list(remote.glob("packs/*")))
        keep(claim, names)

    monkeypatch.setattr(Claim, "keep", expiring)
    assert api.push("demo", remote, store=tmp_path / "ci").moved == 12
    assert lost and not api.verify("demo", store=remote).damage


def test_gc_during_a_build_removes_nothing_that_it_needs(built):
    class Sweeper:
        def planned(self, *_):
            swept.append(empty(built.store))

        finished = planned

    swept = []
    api.untag("demo", store=built.store)
    built.edit("demo.yaml", "[64, 128]", "[64, 128, 256]")
    result = api.build(built.folder / "demo.yaml", store=built.store, jobs=1, progress=Sweeper())
    assert (result.compiled, len(swept), len(swept[0].releases)) == (2, 3, 1)
    assert api.verify(store=built.store).objects == 6 and not api.verify(store=built.store).damage


def test_gc_makes_room_for_its_notice_in_a_full_store_or_says_what_to_delete(tmp_path, monkeypatch):
    def write(storage, name, data, **options):
        if full.exists():
            raise build_farm.StoreError("No space left on device.")
        original(storage, name, data, **options)

    versions(tmp_path, 2)
    original, full = Directory.write, tmp_path / "store.json"
    monkeypatch.setattr(Directory, "write", write)
    with pytest.raises(build_farm.StoreError, match=r"delete (packs|releases)/\w+"):
        empty(tmp_path)
    (full := tmp_path / f"tmp/{'0' * 24}").write_text("what a killed writer left")
    assert len(empty(tmp_path).releases) == 1 and not full.exists()
