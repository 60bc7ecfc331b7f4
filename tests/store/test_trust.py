import json
import subprocess
import sys

import pytest

import build_farm
from build_farm import StoreError, UntrustedError, UsageError, api
from build_farm.store import releases
from tests.support import synthetic


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """`demo` and `other`, both signed by the key `ci`."""
    monkeypatch.chdir(tmp_path)
    for name in ("ci", "stranger"):
        api.keygen(name)
    for name in ("demo", "other"):
        synthetic.release("built", name=name)
        api.push(name, "remote", store="built", key="ci.key")
    return tmp_path / "remote"


def document(remote, folder):
    return remote / folder / f"{api.tags('demo', store=remote)[0].release[7:]}.json"


def another_release(remote):
    (remote / "refs/demo/_").write_bytes((remote / "refs/other/_").read_bytes())


def another_name_claimed(remote):
    another_release(remote)
    document(remote, "signatures").write_text(document(remote, "signatures").read_text().replace("other", "demo"))


def signed_by_a_stranger(remote):
    document(remote, "signatures").unlink()
    api.sign("demo", key="stranger.key", store=remote)


def changed_root(remote):
    document(remote, "releases").write_text(document(remote, "releases").read_text().replace('"k0"', '"k9"'))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda remote: document(remote, "signatures").unlink(), "it is not signed"),
        (signed_by_a_stranger, "it is signed only by"),
        (another_release, "it was signed as `other`, not as `demo`"),
        (another_name_claimed, "does not match it"),
        (changed_root, "its bytes do not match"),
    ],
)
def test_an_untrusted_release_is_refused_before_it_is_parsed(remote, monkeypatch, corrupt, cause):
    corrupt(remote)
    monkeypatch.setattr(releases, "decode", lambda *_: pytest.fail("the release was parsed"))
    with pytest.raises(StoreError, match=cause):
        api.fetch("demo", remote, store="site", trust="ci.pub")
    assert not (remote.parent / "site").exists()
    with pytest.raises(StoreError, match=cause):
        build_farm.open_release("demo", remote, trust="ci.pub")
    monkeypatch.setenv("BUILD_FARM_TRUSTED_KEYS", "ci.pub")
    with pytest.raises(StoreError, match=cause):
        build_farm.open_release("demo", remote)
    assert cause in api.verify("demo", store=remote).damage[0]


def test_the_commands_refuse_with_exit_3_and_the_program_never_starts(built):
    built.run("keygen", "ci")
    program = ["--", sys.executable, "-c", "import os; print('started', os.environ['BUILD_FARM_TRUSTED_KEYS'])"]
    assert "not signed" in built.run("run", "demo", "--trust", "ci.pub", *program, expect=3).stderr
    built.run("fetch", "demo", "--from", "artifacts", "--store", "site", "--trust", "ci.pub", expect=3)
    env = {"BUILD_FARM_TRUSTED_KEYS": "ci.pub", "BUILD_FARM_RELEASE": "demo"}
    by_environment = built.start(program=["-c", "import triton; print('started')"], env=env)
    out, err = by_environment.communicate()
    assert not out and "UntrustedError" in err
    secret = (built.folder / "ci.key").read_text()
    built.run("sign", "demo", env={"BUILD_FARM_SIGNING_KEY": secret})
    assert built.run("run", "demo", "--trust", "ci.pub", *program).stdout == f"started {built.folder}/ci.pub\n"
    assert (built.folder / "ci.key").stat().st_mode & 0o077 == 0
    assert not any(secret.splitlines()[1].encode() in path.read_bytes() for path in built.store.rglob("*.json"))


def test_signatures_add_up_and_travel_through_mirrors_and_bundles(remote):
    second = api.sign("demo", key="stranger.key", store=remote).key
    assert api.fetch("demo", remote, store="mirror").signed_by is None
    digest = api.bundle("demo", "demo.tar", store="mirror").release
    assert api.fetch(digest, "demo.tar", store="site", trust="stranger.pub").signed_by == second
    assert build_farm.open_release(digest, "site", trust=[(remote.parent / "ci.pub").read_text()]).name == "demo"
    assert len(json.loads(document(remote, "signatures").read_text())["signatures"]) == 2


def test_a_folder_of_keys_and_openssl_keys_are_accepted(remote):
    (remote.parent / "keys").mkdir()
    for command in ("genpkey -algorithm ed25519 -out new.key", "pkey -in new.key -pubout -out keys/new.pem"):
        subprocess.run(["openssl", *command.split()], check=True)
    with pytest.raises(UntrustedError):
        api.fetch("demo", remote, store="site", trust="keys")
    key = api.sign("demo", key="new.key", store=remote).key
    assert api.fetch("demo", remote, store="site", trust="keys").signed_by == key


def test_a_missing_or_invalid_key_fails_closed_and_is_not_printed(remote, monkeypatch):
    secret = (remote.parent / "ci.key").read_text()
    for trust in ("ci.key", "absent.pub", "remote", secret, secret.splitlines()[1]):
        with pytest.raises(UsageError) as refusal:
            api.fetch("demo", remote, store="site", trust=trust)
        assert secret.splitlines()[1] not in str(refusal.value)
    with pytest.raises(UsageError, match="not a private Ed25519 key"):
        api.sign("demo", key="ci.pub", store=remote)
    with pytest.raises(UsageError, match="never overwritten"):
        api.keygen("ci")
    for variable in ("BUILD_FARM_TRUSTED_KEYS", "BUILD_FARM_SIGNING_KEY"):
        monkeypatch.setenv(variable, "")
        with pytest.raises(UsageError, match=f"{variable} is .*empty"):
            api.push("demo", "elsewhere", store=remote)


def test_empty_keys_fail_closed_and_a_damaged_signature_is_named_and_repaired(remote):
    for trust in ("", []):
        with pytest.raises(UsageError, match="is empty"):
            build_farm.open_release("demo", remote, trust=trust)
    document(remote, "signatures").write_text(document(remote, "signatures").read_text().replace("demo", "deno"))
    assert "a signature does not match" in api.verify(store=remote).damage[0]
    api.push("demo", remote, store="built")
    assert not api.verify(store=remote).damage
