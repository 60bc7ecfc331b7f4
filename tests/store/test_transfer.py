import json
import os
import ssl
import tarfile

import pytest

import build_farm
from build_farm import DamagedStoreError, StoreError, UsageError, api
from build_farm.store import pack_format, pack_writer
from build_farm.store.backends.registry import open_storage
from tests.support import servers, synthetic
from tests.support.servers import on_both_servers, s3_error
from tests.support.tensors import Tensor

pytestmark = pytest.mark.slow


@pytest.fixture
def ci(tmp_path):
    synthetic.release(tmp_path / "ci")
    return tmp_path / "ci"


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


def is_intact(store, code_objects=12):
    result = api.verify("demo", store=store)
    return (result.damage, result.objects) == ((), code_objects)


@on_both_servers
def test_a_pushed_release_is_fetched_for_the_local_gpu_and_launches(built, bucket, hip):
    pushed = built.json("push", "demo", "--to", bucket)
    assert (pushed["release"], pushed["moved"]) == (built.report["releases"]["demo"], 4)
    output = built.run("fetch", "demo", "--from", bucket, "--target", "local", "--store", "site")
    assert "2 code objects moved" in output.stdout and "for gfx942\n" in output.stdout and " of " in output.stderr
    for store in (built.folder / "site", bucket):
        build_farm.open_release("demo", store).kernel("scale", BLOCK=64)[(1,)](Tensor(), 5)
    assert len(hip.launches()) == 2
    rest = api.fetch("demo", bucket, store=built.folder / "site")
    assert (rest.moved, rest.reused, api.push("demo", bucket, store=built.store).bytes) == (2, 2, 0)
    assert is_intact(built.folder / "site", 4) and is_intact(bucket, 4)


def test_ten_thousand_objects_take_few_requests_and_an_edit_moves_little(tmp_path, bucket, proxy, site):
    shape = {"kernels": 50, "variants": 100, "size": 1000}
    synthetic.release(tmp_path / "first", **shape)
    api.push("demo", bucket, store=tmp_path / "first")
    proxy.traffic()
    assert api.fetch("demo", bucket, store=site).moved == 10_000
    assert proxy.traffic()[0] < 30
    # Another runner, which packs all of the release anew.
    synthetic.release(tmp_path / "second", edits=[7], **shape)
    pushed = api.push("demo", bucket, store=tmp_path / "second")
    proxy.traffic()
    fetched = api.fetch("demo", bucket, store=site)
    assert (pushed.moved, fetched.moved) == (200, 200)
    assert proxy.traffic()[1] < 1.3 * 200 * 1000 and is_intact(site, 10_000)


@pytest.mark.parametrize("has_summary", [True, False])
def test_a_large_pack_is_fetched_by_its_summary_or_else_by_its_index(tmp_path, bucket, proxy, monkeypatch, has_summary):
    with monkeypatch.context() as patch:
        if not has_summary:
            patch.setattr(pack_format, "_MIN_SUMMARIZED", 10**6)
        shape = {"targets": ["gfx942"], "kernels": 4, "variants": 500, "size": 20}
        synthetic.release(tmp_path / "ci", **shape)
        synthetic.release(tmp_path / "ci", edits=[1], **shape)
        # This leaves the edited kernel's old code in the frame, as a gap between the blobs that are indexed.
        api.fetch("demo", tmp_path / "ci", store=tmp_path / "relay")
        api.push("demo", bucket, store=tmp_path / "relay")
    proxy.traffic()
    api.fetch("demo", bucket, store=tmp_path / "site")
    stored = sum(stat.size for stat in open_storage(bucket).scan("packs").values())
    assert (proxy.traffic()[1] < 0.9 * stored) == has_summary and is_intact(tmp_path / "site", 2000)


def test_a_push_does_not_search_every_pack_of_a_large_remote(ci, bucket, proxy):
    remote = open_storage(bucket)
    for number in range(60):
        remote.write(f"packs/{number:064x}", b"of another release")
    api.push("demo", bucket, store=ci)
    synthetic.release(ci, kernels=3)
    proxy.traffic()
    assert api.push("demo", bucket, store=ci).moved == 6 and proxy.traffic()[0] < 70


def test_a_damaged_marker_is_repaired_and_an_empty_layout_is_refused(ci, site):
    api.fetch("demo", ci, store=site)
    (site / "store.json").write_text("{")
    api.fetch("demo", ci, store=site)
    assert is_intact(site)
    next(ci.glob("layouts/*")).write_text('{"format":1,"packs":{}}')
    with pytest.raises(DamagedStoreError, match="lists no target"):
        api.fetch("demo", ci, store=site)


def test_many_edits_do_not_scatter_a_release(tmp_path, ci, site):
    remote = tmp_path / "remote"
    for count in range(16):
        digest = synthetic.release(ci, kernels=16, edits=range(count))
        api.push("demo", remote, store=ci)
        assert api.fetch("demo", remote, store=site).moved == (6 if count else 96)
    for store in (ci, remote, site):
        layout = json.loads((store / f"layouts/{digest[7:]}.json").read_text())["packs"]
        assert max(map(len, layout.values())) <= 6 and not api.verify(store=store).damage


def test_an_interrupted_transfer_resumes(tmp_path, bucket, proxy, site, monkeypatch):
    monkeypatch.setattr(pack_writer, "FRAME_BYTES", 20_000)
    monkeypatch.setattr(pack_writer, "PACK_BYTES", 20_000)
    synthetic.release(tmp_path / "ci", size=20_000)
    last = max(os.listdir(tmp_path / "ci/packs"))
    proxy.before = lambda request: s3_error(400, "Stop") if last in request.path else None
    with pytest.raises(StoreError):
        api.push("demo", bucket, store=tmp_path / "ci")
    proxy.before = lambda request: None
    assert api.tags(store=bucket) == [] and api.push("demo", bucket, store=tmp_path / "ci").reused > 0
    (site / "packs" / last).mkdir(parents=True)  # So that one write fails.
    with pytest.raises(StoreError):
        api.fetch("demo", bucket, store=site)
    (site / "packs" / last).rmdir()
    assert api.tags(store=site) == [] and api.fetch("demo", bucket, store=site).reused > 0 and is_intact(site)


def test_a_fetch_repairs_whatever_is_damaged(ci, site):
    api.fetch("demo", ci, store=site)
    for path in [*site.glob("packs/*"), *site.glob("*/*.json"), site / "refs/demo/_"]:
        for corrupt in (lambda data: data[:-9], lambda data: data[:20] + bytes([data[20] ^ 4]) + data[21:], None):
            path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
            if corrupt or path.parent.name != "demo":
                assert api.verify(store=site).damage
            api.fetch("demo", ci, store=site)
            assert not api.verify(store=site).damage and is_intact(site)


def test_a_changed_byte_at_the_remote_moves_no_ref_and_a_push_repairs_it(ci, bucket, site):
    api.push("demo", bucket, store=ci)
    remote = open_storage(bucket)
    name = f"packs/{min(remote.scan('packs'))}"
    data = bytearray(remote.read(name))
    data[-1000] ^= 1
    remote.write(name, bytes(data))
    with pytest.raises(DamagedStoreError, match=f"cannot supply .* no ref was moved: .* in {name}"):
        api.fetch("demo", bucket, store=site)
    assert api.tags(store=site) == [] and not api.verify(store=site).damage
    assert api.push("demo", bucket, store=ci).moved == 6
    api.fetch("demo", bucket, store=site)
    assert is_intact(site)


def test_a_store_with_some_targets_does_not_move_a_remote_ref_unless_asked(ci, site, tmp_path):
    api.fetch("demo", ci, store=site, targets=["GFX942:xnack-"])
    with pytest.raises(UsageError, match=r"demo was not moved: .* for sm_90"):
        api.push("demo", tmp_path / "remote", store=site)
    assert api.push("demo", tmp_path / "remote", store=site, targets=["gfx942"]).ref is None
    api.tag("demo", "demo:amd", store=site)
    assert api.push("demo:amd", tmp_path / "remote", store=site, targets=["gfx942"]).lacking == ("sm_90",)
    assert [tag.ref for tag in api.tags(store=tmp_path / "remote")] == ["demo:amd"]
    with pytest.raises(UsageError, match="only for gfx942, not for sm_90"):
        api.fetch("demo:amd", tmp_path / "remote", store=site, targets=["sm_90"])
    with pytest.raises(UsageError, match="did you mean `gfx942`"):
        api.fetch("demo", ci, store=site, targets=["gfx924"])


def test_a_fetch_works_from_https_and_never_prints_the_login(ci, site, tmp_path, monkeypatch):
    key, certificate = servers.self_signed(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with servers.static_files(tmp_path, context) as plain:
        url = plain.replace("//", "//me:hunter2@") + "/ci?token=hunter2"
        with pytest.raises(StoreError, match="certificate is not trusted") as refusal:
            api.fetch("demo", url, store=site)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "hunter2" not in repr(api.fetch("demo", url, store=site)) + str(refusal.value) and is_intact(site)
        with pytest.raises(build_farm.ReleaseNotFoundError, match="has no release `demo:absent`"):
            api.fetch("demo:absent", url, store=site)
        with pytest.raises(UsageError, match="is read-only"):
            api.push("demo", url, store=site)


@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_a_public_bucket_is_fetched_by_ranges_over_unreliable_http(tmp_path, bucket, proxy, site):
    synthetic.release(tmp_path / "ci", size=20_000)
    api.push("demo", bucket, store=tmp_path / "ci")
    name = bucket.split("/")[2]
    readers = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [readers]})
    servers.s3_client(proxy.url).put_bucket_policy(Bucket=name, Policy=policy)
    proxy.traffic()
    proxy.before = lambda request: s3_error(503, "SlowDown") if len(proxy.requests) == 2 else None
    proxy.after = lambda request, body: body[:5] if len(proxy.requests) == 5 else body
    api.fetch("demo", f"{proxy.url}/{name}/farm", store=site, targets=["sm_90"])
    assert is_intact(site, 6) and proxy.traffic()[1] < 130_000


def test_a_bundle_is_one_file_that_fetches_and_whose_names_never_become_paths(ci, site, tmp_path):
    api.bundle("demo", tmp_path / "demo.tar", store=ci, targets=["sm_90"])
    api.bundle("demo", tmp_path / "again.tar", store=ci, targets=["sm_90"])
    assert (tmp_path / "demo.tar").read_bytes() == (tmp_path / "again.tar").read_bytes()
    with tarfile.open(tmp_path / "demo.tar", "a") as archive:
        for name in ("../escaped", f"{tmp_path}/escaped", "packs/../../escaped"):
            archive.addfile(tarfile.TarInfo(name))
    api.fetch("demo", tmp_path / "demo.tar", store=site)
    assert is_intact(site, 6) and sorted(os.listdir(tmp_path)) == ["again.tar", "ci", "demo.tar", "site"]
    (tmp_path / "cut.tar").write_bytes((tmp_path / "again.tar").read_bytes()[:2000])
    with pytest.raises(StoreError, match="nor a complete bundle"):
        api.fetch("demo", tmp_path / "cut.tar", store=site)


@pytest.mark.parametrize("pattern", ["layouts/*", "refs/demo/_"])
def test_a_name_from_a_remote_never_leads_out_of_the_store(ci, site, pattern):
    path = next(ci.glob(pattern))
    path.write_text(json.dumps({"format": 1, "release": "sha256:../../x", "packs": {"gfx942": ["../../x"]}}))
    with pytest.raises(DamagedStoreError, match=path.name):
        api.fetch("demo", ci, store=site)
    assert not site.exists()


def test_a_frame_that_would_inflate_past_the_limit_is_refused(ci, site):
    for pack in ci.glob("packs/*"):
        data = pack.read_bytes()
        # A zstd header that states a content size of 1 TiB.
        pack.write_bytes(data[:16] + b"\xe0" + (2**40).to_bytes(8, "little") + data[25:])
    with pytest.raises(DamagedStoreError, match="impossible size"):
        api.fetch("demo", ci, store=site)


@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_each_server_error_has_its_own_message(project, ci, bucket, proxy):
    def output(to=bucket, **env):
        text = project.run("push", "demo", "--store", ci, "--to", to, env=env, expect=3).stderr
        assert "hunter2" not in text and "dummy-secret" not in text
        return text

    assert "does not accept the credentials" in output(AWS_SECRET_ACCESS_KEY="hunter2")
    assert "no credentials were found" in output(
        AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="", HOME=str(project.folder)
    )
    assert "no such bucket" in output("s3://absent/farm")
    down = f"http://me:hunter2@127.0.0.1:{servers.free_port()}"
    assert "unreachable" in output(AWS_ENDPOINT_URL=down, AWS_MAX_ATTEMPTS="1")
    proxy.before = lambda request: s3_error(507, "XMinioStorageFull") if request.method == "PUT" else None
    assert "the server's disk is full" in output()


def test_a_server_that_rejects_checksum_trailers_is_sent_none(ci, bucket, proxy, site):
    def refuse(request):
        modern = [name for name in request.headers if "checksum" in name.lower() or "trailer" in name.lower()]
        return s3_error(400, "InvalidArgument") if modern or "aws-chunked" in str(request.headers) else None

    proxy.before = refuse
    api.push("demo", bucket, store=ci)
    api.fetch("demo", bucket, store=site)
    assert is_intact(site)


@pytest.mark.parametrize("behaviour", ["conflicts", "ignores", "refuses", "refuses with 400", "throttles", "hangs up"])
def test_a_ref_never_names_what_is_missing_however_the_server_behaves(ci, bucket, proxy, site, behaviour):
    seen, direct = set(), open_storage(bucket)

    def first(request):
        return (request.method, request.path) not in seen and not seen.add((request.method, request.path))

    def before(request):
        conditions = [name for name in ("If-Match", "If-None-Match") if name in request.headers]
        if request.method == "PUT" and "/refs/" in request.path:
            assert not api.verify(digest, store=bucket).damage
        if conditions and behaviour == "conflicts" and first(request):
            return s3_error(409, "ConditionalRequestConflict")
        if conditions and behaviour == "refuses":
            return s3_error(501, "NotImplemented")
        if conditions and behaviour == "refuses with 400":
            return s3_error(400, "NotImplemented")
        if behaviour == "throttles" and "/refs/" in request.path and first(request):
            return s3_error(503, "SlowDown")
        for name in conditions if behaviour == "ignores" else ():
            del request.headers[name]

    proxy.before = before
    proxy.after = lambda request, body: (
        body[:9] if behaviour == "hangs up" and "/packs/" in request.path and first(request) else body
    )
    for edits in ([], [0]):
        digest = synthetic.release(ci, edits=edits)
        api.push("demo", bucket, store=ci)
    assert api.fetch("demo", bucket, store=site).release == digest and is_intact(site)
    assert len(json.loads(direct.read("refs/demo/_"))["history"]) == 1
    assert seen or behaviour.startswith(("ignores", "refuses"))


def test_a_reader_who_may_not_list_the_bucket_can_fetch(ci, bucket, proxy, site):
    api.push("demo", bucket, store=ci)
    hidden = ("list-type", "/notes/", "/signatures/")
    proxy.before = lambda request: s3_error(403, "AccessDenied") if any(x in request.path for x in hidden) else None
    api.fetch("demo", bucket, store=site)
    assert is_intact(site)
