"""What keeps a store small, and what `gc` must still not harm."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from build_farm import DamagedStoreError, StoreError, api
from build_farm.model.encoding import digest_of
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.registry import open_storage
from build_farm.store.cache import Cache
from build_farm.store.store import open_store
from tests.support import servers, synthetic
from tests.support.project import wait_for

pytestmark = pytest.mark.slow

SHAPE = {"targets": ["gfx942"], "kernels": 4, "size": 5000}


def collect(store, keep=0, **options):
    return api.gc(store=store, keep=keep, older_than="0", **options)


def size(store):
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def packs(store):
    return {f"packs/{name}" for name in open_storage(store).scan("packs")}


def corrupt(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.fixture
def sparse(tmp_path):
    """A store whose ref uses a quarter of its first pack, and that pack's name."""
    store = tmp_path / "store"
    synthetic.release(store, **SHAPE)
    (first,) = packs(store)
    synthetic.release(store, edits=[0, 1, 2], **SHAPE)
    return store, first


def test_a_sparse_pack_is_repacked_once_and_a_dry_run_foresees_it(sparse, tmp_path):
    store, first = sparse
    digest, before = synthetic.release(tmp_path / "fresh", edits=[0, 1, 2], **SHAPE), size(store)
    assert not api.gc(store=store, keep=0).repacked  # It is young.
    assert not collect(store, keep=1).repacked  # The earlier release uses it.
    foreseen = collect(store, dry_run=True)
    assert size(store) == before
    done = collect(store)
    assert (done.repacked, done.files, done.bytes) == ((first,), foreseen.files, before - size(store))
    assert foreseen.bytes == pytest.approx(done.bytes, rel=0.05)
    assert size(store) < 1.02 * size(tmp_path / "fresh")
    assert api.show("demo", store=store).digest == digest and not api.verify(store=store).damage
    assert collect(store).files == ()


def test_a_pack_that_is_mostly_used_stays(tmp_path):
    for edits in ([], [0]):
        synthetic.release(tmp_path, edits=edits, **SHAPE)
    before = packs(tmp_path)
    assert collect(tmp_path).releases and packs(tmp_path) == before


def test_many_small_frames_are_compressed_together_though_all_are_used(tmp_path):
    for kernels in range(1, 6):
        assert kernels == 1 or not collect(tmp_path).repacked
        synthetic.release(tmp_path, **SHAPE | {"kernels": kernels})
    assert len(collect(tmp_path).repacked) == 5 and len(packs(tmp_path)) == 1
    assert collect(tmp_path).files == () and not api.verify(store=tmp_path).damage


def test_frames_that_a_fetch_copied_whole_for_a_few_blobs_are_repacked(sparse, tmp_path):
    api.fetch("demo", sparse[0], store=tmp_path / "site")
    before = size(tmp_path / "site")
    assert collect(tmp_path / "site").bytes > before / 3 and not api.verify(store=tmp_path / "site").damage


def test_a_bucket_is_repacked_and_neither_a_push_nor_a_fetch_then_moves_anything(bucket, tmp_path):
    for edits in ([], [0, 1, 2]):
        synthetic.release(tmp_path / "ci", edits=edits, **SHAPE | {"targets": ["gfx942", "sm_90"]})
        api.push("demo", bucket, store=tmp_path / "ci")
    assert len(collect(bucket).repacked) == 2 and not api.verify(store=bucket).damage
    assert api.push("demo", bucket, store=tmp_path / "ci").bytes == 0
    assert api.fetch("demo", bucket, store=tmp_path / "ci").bytes == 0


def test_a_store_stays_within_twice_a_fresh_one_as_it_is_edited(tmp_path):
    store, rng, edits, sizes = tmp_path / "store", random.Random(0), [], []
    shape = SHAPE | {"kernels": 8, "variants": 2, "size": 4000}
    for _ in range(40):
        edits.append(rng.randrange(8))
        synthetic.release(store, edits=edits, **shape)
        collect(store, keep=1)
        sizes.append(size(store))
    synthetic.release(tmp_path / "fresh", edits=edits, **shape)
    assert max(sizes) < 2 * size(tmp_path / "fresh")
    assert (result := api.verify(store=store)).releases == 2 and not result.damage


def test_a_reader_that_cannot_list_outlives_a_repacking(sparse, tmp_path):
    store, _ = sparse

    class Repacking:
        def planned(self, size):
            collect(store)

        def moved(self, size):
            pass

    with servers.static_files(store) as url:
        release = open_store(url).release("demo")
        assert api.fetch("demo", url, store=tmp_path / "site", progress=Repacking()).moved == 12
        assert len(release.contents().shards) == 4
    assert sparse[1] not in packs(store) and not api.verify(store=tmp_path / "site").damage


@pytest.mark.parametrize("other", ["push", "gc", "untag"])
def test_another_command_between_any_two_writes_of_a_repacking_harms_neither(sparse, tmp_path, monkeypatch, other):
    write, store = Directory.write, tmp_path / "copy"
    synthetic.release(tmp_path / "ci", tag="old", **SHAPE)  # It brings the whole sparse pack back into use.
    commands = {
        "push": lambda: api.push("demo:old", store, store=tmp_path / "ci"),
        "gc": lambda: collect(store),
        "untag": lambda: (api.untag("demo", store=store), collect(store)),
    }

    def interleaved(method):
        def call(storage, name, *arguments, **options):
            if method is not write or not name.startswith("layouts/"):  # That write is under the lock of `update`.
                writes.append(name)
                if len(writes) == at:
                    commands[other]()
            method(storage, name, *arguments, **options)

        return call

    monkeypatch.setattr(Directory, "write", interleaved(write))
    monkeypatch.setattr(Directory, "update", interleaved(Directory.update))
    for at in range(1, 20):
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(sparse[0], store)
        writes = []
        collect(store)
        result = api.verify(store=store)
        assert not result.damage
        if len(writes) < at:
            break
        assert result.releases == {"push": 2, "gc": 1}.get(other, result.releases)
    assert 5 < at < 19


def test_a_damaged_release_is_left_alone(sparse):
    store, first = sparse
    corrupt(store / first)
    before = packs(store)
    assert not collect(store).repacked and packs(store) == before


def test_a_pack_that_holds_the_only_intact_copy_stays_though_no_layout_lists_it(sparse):
    store, first = sparse
    old, before = (store / first).read_bytes(), packs(store)
    collect(store)
    (store / first).write_bytes(old)
    (new,) = packs(store) - before
    corrupt(store / new)
    assert collect(store).files == ()
    release = open_store(store).release("demo")
    assert all(release.blob(v.built.digest, "gfx942") for shard in release.contents().shards for v in shard.variants)


def test_the_build_cache_loses_the_results_and_the_folders_of_removed_code(built):
    cache = Cache(open_storage(built.store))
    groups = sorted((built.store / "cache").iterdir())
    results = cache.read(group := f"sha256:{groups[0].name}")
    item = next(iter(results.values()))
    gone = {str(n): type(item)(digest_of(bytes(n)), item.size, item.launch, item.resources) for n in range(9)}
    cache.add(digest_of(b"an edited kernel"), gone)
    cache.add(group, gone)
    cache.merge(group, {})
    collect(built.store)
    assert cache.read(group) == results and sorted((built.store / "cache").iterdir()) == groups
    assert built.build()["compiled"] == 0


def test_edits_that_change_no_code_do_not_pile_up_in_the_build_cache(built):
    cache, groups = Cache(open_storage(built.store)), set((built.store / "cache").iterdir())
    results = cache.read(f"sha256:{min(groups).name}")
    earlier = [built.store / cache.add(digest_of(bytes(edit)), results) for edit in range(5)]
    for edit, path in enumerate(earlier):
        os.utime(path, (0, edit))
    collect(built.store)
    assert set((built.store / "cache").iterdir()) == groups | {earlier[-1].parent}


@pytest.mark.parametrize("linked", ["refs", "refs/demo", "refs/demo/_", "layouts", "packs"])
def test_what_a_ref_reaches_through_a_link_stays(sparse, tmp_path, linked):
    store, _ = sparse
    (store / linked).rename(tmp_path / "elsewhere")
    (store / linked).symlink_to(tmp_path / "elsewhere")
    collect(store)
    assert api.verify("demo", store=store).damage == () and [tag.ref for tag in api.tags(store=store)] == ["demo"]
    if linked.startswith("refs"):
        (tmp_path / "elsewhere").rename(tmp_path / "unmounted")
        with pytest.raises(DamagedStoreError, match=r"gc removed nothing.* is a broken link"):
            collect(store)


def test_nothing_is_removed_from_a_linked_folder_and_a_cycle_of_links_is_an_error(sparse, tmp_path):
    store, _ = sparse
    (tmp_path / "other").mkdir()
    (tmp_path / "other/packs").symlink_to(store / "packs")
    synthetic.release(tmp_path / "other", name="other", kernels=1)
    collect(tmp_path / "other")
    assert not api.verify(store=store).damage
    (store / "refs/loop").symlink_to(store / "refs")
    with pytest.raises(StoreError, match="symbolic links"):
        collect(store)


def test_a_writer_holds_gc_off_until_it_is_known_to_have_ended(sparse):
    store, first = sparse
    script = f"""
import sys
from build_farm.store.backends.registry import open_remote
open_remote(sys.argv[1]).claim().keep([{first!r}])
print(flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, store], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        writer.send_signal(signal.SIGSTOP)
        try:
            assert collect(store).claimed_since and first in packs(store)
        finally:
            writer.kill()
        wait_for(lambda: collect(store, dry_run=True).claimed_since is None)  # It has not been reaped yet.
    (claim,) = (store / "claims").iterdir()
    record = json.loads(claim.read_text())
    claim.write_text(json.dumps(record | {"pid_space": "another machine"}))
    assert collect(store).claimed_since and first in packs(store)
    claim.write_text(json.dumps(record))
    assert collect(store).repacked == (first,) and not os.listdir(store / "claims")
