"""What a registry adds to the remote contract: the artifact, other tools, and the lack of conditional writes."""

import http.server
import json
import os
import re
import subprocess

import pytest

from build_farm import DamagedStoreError, StoreError, UsageError, api
from build_farm.model.release import Ref
from build_farm.store.backends.registry import open_remote
from build_farm.store.store import open_store
from tests.support import registries, servers, synthetic

pytestmark = pytest.mark.slow


@pytest.fixture
def ci(tmp_path):
    synthetic.release(tmp_path / "ci", tag="prod")
    return tmp_path / "ci"


@pytest.fixture
def front(repository, registry_server):
    """A proxy in front of the registry. `front.repository` is the repository's URL through it."""
    with servers.Proxy(f"http://{registry_server}") as proxy:
        proxy.repository = repository.replace(registry_server, proxy.url.removeprefix("http://"))
        yield proxy


@pytest.fixture
def tool(tmp_path):
    """Runs oras or cosign. Whatever is not for loopback goes to a proxy that refuses it, and fails the test."""

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            outside.append(self.path)
            self.send_error(403)

        do_GET = do_CONNECT

    def run(name, *arguments):
        if not (program := servers.find_tool(name)):
            pytest.skip(f"needs {name}: .ci/run installs it in .tools/oci")
        env = {"HOME": str(tmp_path), "COSIGN_PASSWORD": "", "HTTP_PROXY": url, "HTTPS_PROXY": url, "TUF_MIRROR": url}
        command = [program, *(str(argument).removeprefix("oci://") for argument in arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        assert (done.returncode, outside) == (0, []), done.stderr
        return done.stdout

    outside = []
    with servers.serving(Refusing) as url:
        yield run


def copy(tool, source, destination):
    tool("oras", "cp", "--from-plain-http", "--to-plain-http", source, destination)


def test_the_commands_take_a_repository(built, repository):
    digest = built.report["releases"]["demo"]
    assert built.json("push", "demo", "--to", repository)["moved"] == 4
    built.run("tag", "demo", "demo:prod", "--store", repository)
    listed = built.json("tags", "--store", repository)["tags"]
    assert [(tag["ref"], tag["release"]) for tag in listed] == [("demo", digest), ("demo:prod", digest)]
    assert built.json("fetch", "demo:prod", "--from", repository, "--store", "site")["release"] == digest
    local = built.json("diff", "demo", "demo")
    assert built.json("diff", "demo:prod", "demo", "--old-store", repository) == local


def test_oras_copies_a_release_whole_with_its_signed_move_and_a_later_signature(ci, repository, tool, tmp_path):
    keys = [api.keygen(tmp_path / name) for name in ("first", "second")]
    digest = (pushed := api.push("demo:prod", repository, store=ci, key=tmp_path / "first.key")).release
    api.sign(digest, key=tmp_path / "second.key", store=repository)
    copy(tool, f"{repository}:demo__prod", f"{(mirror := f'{repository}-mirror')}:demo__prod")
    assert api.tags(store=mirror) == api.tags(store=repository)
    fetched = api.fetch(
        "demo:prod", mirror, store=tmp_path / "a", trust=tmp_path / "first.pub", require_signed_tags=True
    )
    assert (fetched.signed_by, fetched.counter) == (keys[0], pushed.counter)
    assert api.fetch(digest, mirror, store=tmp_path / "b", trust=tmp_path / "second.pub").signed_by == keys[1]
    result = api.verify(store=mirror)
    assert (result.releases, result.objects, result.damage) == (1, 12, ())
    # A push of one target, with no key, takes nothing away from the copy.
    assert api.push("demo:prod", mirror, store=ci, targets=["sm_90"]).bytes == 0
    assert len(open_store(mirror, tmp_path / "second.pub").release("demo:prod").layout) == 2


def test_cosign_signs_a_release_and_pushing_it_again_keeps_the_signature(ci, repository, tool):
    api.push("demo:prod", repository, store=ci)
    tool("cosign", "generate-key-pair")
    image, offline = f"{repository}:demo__prod", ("--use-signing-config=false", "--tlog-upload=false")
    tool("cosign", "sign", "--yes", "--key", "cosign.key", *offline, image)
    api.push("demo:prod", repository, store=ci)
    (signed,) = json.loads(tool("cosign", "verify", "--key", "cosign.pub", "--insecure-ignore-tlog", image))
    assert (
        signed["critical"]["image"]["docker-manifest-digest"] == tool("oras", "resolve", "--plain-http", image).strip()
    )
    assert [tag.ref for tag in api.tags(store=repository)] == ["demo:prod"] and not api.verify(store=repository).damage


def test_a_tag_of_something_else_is_neither_listed_nor_replaced(ci, repository, tool):
    tool("oras", "push", "--plain-http", f"{repository}:demo__prod", "ci/store.json")
    with pytest.raises(UsageError, match="demo__prod is not a build-farm release"):
        api.push("demo:prod", repository, store=ci)
    assert api.tags(store=repository) == []


def test_untag_never_removes_a_tag_that_shares_the_manifest(ci, repository, tool):
    api.push("demo:prod", repository, store=ci)
    tool("oras", "tag", "--plain-http", f"{repository}:demo__prod", "demo__copy")
    with pytest.raises(StoreError, match="without demo__prod"):
        api.untag("demo:copy", store=repository)
    api.tag("demo:prod", "demo:copy", store=repository)
    api.untag("demo:copy", store=repository)
    assert [tag.ref for tag in api.tags(store=repository)] == ["demo:prod"]


def test_a_target_takes_only_its_own_layers(ci, front, tmp_path):
    api.push("demo:prod", front.repository, store=ci)
    front.traffic()
    api.fetch("demo:prod", front.repository, store=tmp_path / "site", targets=["sm_90"])
    paths, layout = " ".join(request.path for request in front.requests), open_store(ci).release("demo:prod").layout
    assert {target: name in paths for target, (name,) in layout.items()} == {"gfx942": False, "sm_90": True}


@pytest.mark.parametrize("runner", ["first", "fresh"])
def test_after_an_edit_little_more_than_that_kernel_moves(front, tmp_path, runner):
    shape, kernel = {"targets": ["gfx942"], "kernels": 40, "variants": 50, "size": 1000}, 50 * 1000
    synthetic.release(tmp_path / "first", tag="c0ffee", **shape)
    api.push("demo:c0ffee", front.repository, store=tmp_path / "first")
    api.fetch("demo:c0ffee", front.repository, store=tmp_path / "site")
    synthetic.release(tmp_path / runner, tag="decade", edits=[7], **shape)
    front.traffic()
    assert api.push("demo:decade", front.repository, store=tmp_path / runner).moved == 50
    # A runner that packed all of the release anew must download the old pack's summary.
    assert front.traffic()[1] < 2 * kernel + (runner == "fresh") * 10 * 2000
    assert api.fetch("demo:decade", front.repository, store=tmp_path / "site").moved == 50
    assert front.traffic()[1] < 2 * kernel


def test_a_ref_that_moves_during_a_change_is_read_again(ci, repository):
    def change(old):
        if rivals:
            open_remote(repository).set_ref(Ref("demo", "prod"), lambda _: document + rivals.pop())
        return old + b"\n"

    api.push("demo:prod", repository, store=ci)
    remote, rivals = open_remote(repository), [b" "]
    document = remote.get_ref(Ref("demo", "prod"))
    remote.set_ref(Ref("demo", "prod"), change)
    assert remote.get_ref(Ref("demo", "prod")) == document + b" \n"


def test_a_push_survives_throttling_lost_uploads_and_immutable_tags(ci, front, tmp_path):
    def before(request):
        step = (request.method, re.sub(r"/uploads/.*digest=", "", request.path))
        is_first = step not in seen and not seen.add(step)
        if request.method == "PUT" and "/manifests/" in request.path and not is_first:
            return 400, {}, b'{"errors": [{"code": "TAG_INVALID"}]}'
        if is_first and request.method in ("PUT", "POST") and "/uploads/" in request.path:
            return 404 if request.method == "PUT" else 429, {}, b""

    seen, front.before = set(), before
    api.push("demo:prod", front.repository, store=ci)
    digest = synthetic.release(ci, edits=[0], tag="next")
    api.push("demo:next", front.repository, store=ci)
    assert api.fetch("demo:next", front.repository, store=tmp_path / "site").release == digest
    with pytest.raises(StoreError, match=r"demo__prod: the registry returned HTTP 400 \(TAG_INVALID\)"):
        api.tag("demo:next", "demo:prod", store=front.repository)


def test_tags_are_listed_across_pages(ci, front):
    def paged(request):
        if "/tags/list" in request.path:
            tag, link = ("demo__prod", "") if "last=" in request.path else ("demo", '<list?last=demo>; rel="next"')
            return 200, {"Link": link}, json.dumps({"tags": [tag]}).encode()

    api.push("demo:prod", front.repository, store=ci)
    api.tag("demo:prod", "demo", store=front.repository)
    front.before = paged
    assert [tag.ref for tag in api.tags(store=front.repository)] == ["demo", "demo:prod"]


def test_a_changed_byte_in_any_response_is_refused(ci, front, tmp_path):
    api.push("demo:prod", front.repository, store=ci)
    front.traffic()
    api.fetch("demo:prod", front.repository, store=tmp_path / "good")
    blobs = {request.path for request in front.requests if "/blobs/" in request.path}
    assert len(blobs) == 5
    for path in blobs:
        front.after = lambda request, body, path=path: (
            body[:20] + b"\xff" + body[21:] if request.path == path and body else body
        )
        with pytest.raises(DamagedStoreError):
            api.fetch("demo:prod", front.repository, store=tmp_path / os.urandom(4).hex())


def test_an_absent_repository_and_a_registry_that_cannot_delete_are_named(ci, repository, tmp_path):
    with pytest.raises(StoreError, match="there is no repository at"):
        api.fetch("demo", repository, store=tmp_path / "site")
    with registries.registry(tmp_path, deletes=False) as host:
        api.push("demo:prod", url := registries.new_repository(host), store=ci)
        with pytest.raises(StoreError, match=r"cannot delete .* 405 .* turned off"):
            api.untag("demo:prod", store=url)


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "/kernels",
        "localhost",
        "localhost/A",
        "localhost/a:prod",
        "localhost/a/../b",
        "localhost:99999/a",
        "me:hunter2@localhost/a",
    ],
)
def test_an_invalid_url_is_refused_and_not_printed(rest):
    with pytest.raises(UsageError, match="Write oci://HOST/REPOSITORY") as refusal:
        open_remote(f"oci://{rest}")
    assert "hunter2" not in str(refusal.value)
