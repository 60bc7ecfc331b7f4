"""The release-level contract that every back end implements. Read-only ones pass the reading half."""

import hashlib
import shutil
from types import SimpleNamespace

import pytest

import build_farm
from build_farm import ReleaseNotFoundError, StoreError, UsageError, api
from build_farm.model.encoding import digest_of
from build_farm.model.release import Ref, Tag
from build_farm.store.backends.registry import open_remote
from build_farm.store.backends.remote import Part
from build_farm.store.store import Store
from build_farm.store.wheels.installed import installed_wheels
from tests.support import servers, synthetic

pytestmark = pytest.mark.slow

ABSENT = "0" * 64
WRITABLE = ["directory", "minio", "registry"]
READ_ONLY = ["http", "bundle", "wheels"]


@pytest.fixture
def source(tmp_path):
    digest = synthetic.release(tmp_path / "source")
    return SimpleNamespace(path=tmp_path / "source", digest=digest)


@pytest.fixture(params=[*WRITABLE, *READ_ONLY])
def remote(request, source, tmp_path, monkeypatch):
    """A back end that holds the source's release as `demo`."""
    if request.param == "http":
        with servers.static_files(source.path) as url:
            yield open_remote(url)
    elif request.param == "bundle":
        yield open_remote(api.bundle("demo", tmp_path / "demo.tar", store=source.path).destination)
    elif request.param == "wheels":
        api.export_wheels("demo", tmp_path / "dist", store=source.path)
        for wheel in tmp_path.glob("dist/*.whl"):
            shutil.unpack_archive(wheel, tmp_path / "packages", "zip")
        monkeypatch.syspath_prepend(tmp_path / "packages")
        yield open_remote(installed_wheels()["demo"])
    else:
        location = tmp_path / "remote"
        if request.param == "registry":
            location = request.getfixturevalue("repository")
        elif request.param != "directory":
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := request.getfixturevalue(f"{request.param}_server"))
            location = f"s3://{servers.new_bucket(endpoint)}/farm"
        yield open_remote(api.push("demo", location, store=source.path).destination)


writable = pytest.mark.parametrize("remote", WRITABLE, indirect=True)


def test_refs_releases_and_packs_are_read_and_what_is_absent_is_none(remote, source):
    assert remote.require_existing().get_ref(Ref("demo")) == (source.path / "refs/demo/_").read_bytes()
    assert digest_of(remote.get_release(source.digest, Part.ROOT)) == source.digest
    assert remote.get_ref(Ref("demo", "absent")) is remote.get_release(source.digest, Part.SIGNATURES) is None
    assert remote.get_release(f"sha256:{ABSENT}", Part.ROOT) is remote.open_pack(ABSENT) is None
    (name,) = Store(remote).release("demo").layout["sm_90"]
    assert remote.has_packs([name, ABSENT]) == {name}
    pack = remote.open_pack(name)
    assert (hashlib.sha256(pack.read(0, pack.size)).hexdigest(), pack.read(1, 4)) == (name, b"FARM")


def test_a_back_end_lists_only_if_it_declares_so(remote, source):
    if remote.listable:
        assert (remote.list_refs(), remote.list_releases()) == ([Ref("demo", None)], [source.digest])
    else:
        with pytest.raises(StoreError, match="cannot be listed"):
            remote.list_refs()
    with pytest.raises(ReleaseNotFoundError) as error:
        Store(remote).release("demos")
    assert ("did you mean `demo`" in str(error.value)) == remote.listable


def test_a_release_is_opened_verified_and_fetched(remote, source, tmp_path):
    assert len(build_farm.open_release("demo", remote.address).entries) == 2
    assert api.fetch("demo", remote.address, store=tmp_path / "site").release == source.digest
    for store in (remote.address, tmp_path / "site"):
        result = api.verify("demo", store=store)
        assert (result.objects, result.damage) == (12, ())


@pytest.mark.parametrize("remote", READ_ONLY, indirect=True)
def test_a_read_only_back_end_refuses_to_write(remote):
    assert not remote.writable
    for write in (remote.create, lambda: remote.put_pack(ABSENT, b""), lambda: remote.delete_ref(Ref("demo", None))):
        with pytest.raises(UsageError, match="read-only"):
            write()


@writable
def test_putting_a_release_changes_only_the_given_parts(remote, source):
    for _ in range(2):
        remote.put_release(source.digest, {Part.NOTES: lambda old: (old or b"") + b"x"})
    assert remote.get_release(source.digest, Part.NOTES) == b"xx"
    assert digest_of(remote.get_release(source.digest, Part.ROOT)) == source.digest


@writable
def test_a_ref_comes_back_as_it_was_set_under_any_name_and_a_failed_change_leaves_it(remote, source):
    def refuse(old):
        raise StoreError("refused")

    refs = [Ref("a__b"), Ref("a", "b"), Ref("a_", "b"), Ref("N" * 100, "t" * 100), Ref("sha256-0")]
    documents = [f'{{ "release": "{source.digest}", "unknown": "{ref}" }}'.encode() for ref in refs]
    for ref, document in zip(refs, documents, strict=True):
        remote.set_ref(ref, lambda old, new=document: new)
    with pytest.raises(StoreError, match="refused"):
        remote.set_ref(refs[0], refuse)
    again = open_remote(remote.address)
    assert list(map(again.get_ref, refs)) == documents and set(again.list_refs()) == {*refs, Ref("demo")}


@writable
def test_targets_that_are_pushed_apart_are_joined_under_every_ref(remote, source, tmp_path):
    digest = synthetic.release(source.path, edits=[0], tag="amd")
    api.push("demo:amd", remote.address, store=source.path, targets=["gfx942"])
    api.push(digest, remote.address, store=source.path, targets=["sm_90"])
    assert api.fetch("demo:amd", remote.address, store=tmp_path / "site").targets == ("gfx942", "sm_90")


@writable
def test_a_push_reuses_packs_and_refs_are_moved_rolled_back_and_removed(remote, source):
    store = remote.address
    assert api.push("demo", store, store=source.path).bytes == 0
    second = synthetic.release(source.path, edits=[0])
    assert api.push("demo", store, store=source.path).moved == 6
    assert api.tag("demo", "demo:next", store=store) == Tag("demo:next", second, ())
    assert api.tags(store=store) == [Tag("demo", second, (source.digest,)), Tag("demo:next", second, ())]
    assert api.rollback("demo", store=store) == Tag("demo", source.digest, ())
    assert [remote.delete_ref(Ref("demo", "next")) for _ in range(2)] == [True, False]


@writable
def test_a_signature_is_stored_with_its_release(remote, tmp_path):
    key = api.keygen(tmp_path / "ci")
    api.sign("demo", key=tmp_path / "ci.key", store=remote.address)
    assert api.fetch("demo", remote.address, store=tmp_path / "site", trust=tmp_path / "ci.pub").signed_by == key


@pytest.mark.parametrize("remote", ["registry"], indirect=True)
def test_gc_is_refused_where_there_are_no_files(remote):
    with pytest.raises(UsageError, match="holds only releases"):
        api.gc(store=remote.address)
