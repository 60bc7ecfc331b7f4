"""Logging in to a registry: TLS, passwords, tokens, Docker's config and its helpers."""

import json
import logging
import os
from types import SimpleNamespace

import pytest

from build_farm import StoreError, api
from build_farm.store.backends.oci import authentication
from build_farm.store.backends.oci.docker_config import DOCKER_HUB, Credentials, find_credentials
from tests.support import registries, servers, synthetic
from tests.support.registries import PASSWORD, REFRESH_TOKEN, basic, new_repository


@pytest.fixture(scope="module")
def tls(registry_server, tmp_path_factory):
    return servers.self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def tokens(tls, tmp_path_factory):
    """A token server. `host` is the registry that trusts it."""
    folder = tmp_path_factory.mktemp("tokens")
    with registries.TokenServer(*tls) as server, registries.registry(folder, auth=server) as server.host:
        yield server


@pytest.fixture
def user(tmp_path, monkeypatch, caplog):
    """Someone with a release and a Docker config. No secret may reach their log or an error that they see."""

    def configure(config, helper=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\nread -r server\n{helper}\n")
        (tmp_path / "docker-credential-test").chmod(0o755)

    def is_refused(url, message):
        with pytest.raises(StoreError, match=message) as error:
            api.push("demo", url, store=tmp_path / "ci")
        shown.append(str(error.value))

    def fetch(url):
        assert api.fetch("demo", url, store=tmp_path / os.urandom(4).hex()).moved == 2

    def push(url):
        shown.append(repr(api.push("demo", url, store=tmp_path / "ci")))
        return url

    shown = []
    synthetic.release(tmp_path / "ci", targets=["gfx942"], kernels=1, variants=2)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    caplog.set_level(logging.DEBUG)
    yield SimpleNamespace(configure=configure, is_refused=is_refused, fetch=fetch, push=push)
    text = " ".join([*shown, *(record.getMessage() for record in caplog.get_records("call"))])
    assert not [secret for secret in (PASSWORD, basic("writer"), "eyJhbGci") if secret in text]


def printing(username, secret):
    return f"echo '{json.dumps({'Username': username, 'Secret': secret})}'"


@pytest.mark.parametrize(("has_tls", "auth"), [(False, "password"), (True, None), (True, "password")])
def test_a_release_travels_with_a_password_and_with_tls(user, tls, tmp_path, monkeypatch, has_tls, auth):
    (tmp_path / "registry").mkdir()
    with registries.registry(tmp_path / "registry", tls=tls if has_tls else None, auth=auth) as host:
        url = new_repository(host)
        if has_tls:
            user.is_refused(url, "certificate is not trusted")
            monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
        if auth:
            user.is_refused(url, rf"config.json has no credentials for it. Run `docker login {host}`")
            user.configure({"auths": {host: {"auth": basic("writer", f"not-{PASSWORD}")}}})
            user.is_refused(url, r"credentials are wrong.*HTTP 401")
            user.configure({"auths": {host: {"auth": basic("writer")}}})
        user.fetch(user.push(url))


@pytest.mark.parametrize("source", ["password", "refresh token", "helper", "helper's refresh token"])
def test_a_token_is_obtained_with_any_kind_of_credentials(user, tokens, source):
    user.configure(
        *{
            "password": [{"auths": {f"https://{tokens.host}/v2/": {"auth": basic("writer")}}}],
            "refresh token": [{"auths": {tokens.host: {"auth": basic("0", ""), "identitytoken": REFRESH_TOKEN}}}],
            "helper": [{"credHelpers": {tokens.host: "test"}, "credsStore": "absent"}, printing("writer", PASSWORD)],
            "helper's refresh token": [{"credsStore": "test"}, printing("<token>", REFRESH_TOKEN)],
        }[source]
    )
    tokens.issued.clear()
    user.fetch(user.push(new_repository(tokens.host)))
    assert len(tokens.issued) == 2


def test_a_token_grants_no_more_than_its_user_may_do(user, tokens):
    user.configure({"auths": {tokens.host: {"auth": basic("writer")}}})
    url = user.push(new_repository(tokens.host))
    for login, message in ((basic("reader"), "cannot write .* lack this right"), (basic("nobody"), "cannot log in")):
        user.configure({"auths": {tokens.host: {"auth": login}}})
        user.is_refused(f"{url}-2", message)
    user.configure({"credsStore": "test"}, "echo credentials not found in native keychain; exit 1")
    user.fetch(url)
    user.configure({"auths": {tokens.host: {"auth": basic("writer")}}})
    api.untag("demo", store=url)
    assert api.tags(store=url) == []


def test_an_expired_token_is_renewed_and_none_follows_a_redirect(user, tokens):
    def expire_and_redirect(request):
        if (
            request.headers["Authorization"] == f"Bearer {tokens.issued[0] if tokens.issued else ''}"
            and request.method == "PUT"
        ):
            request.headers.replace_header("Authorization", "Bearer expired")
        if request.method == "GET" and "/blobs/" in request.path:
            storage.login = request.headers["Authorization"]
            return 307, {"Location": storage.url + request.path}, b""

    def log_in(request):
        leaked.append(request.headers["Authorization"])
        request.headers["Authorization"] = storage.login

    with servers.Proxy(f"http://{tokens.host}") as front, servers.Proxy(f"http://{tokens.host}") as storage:
        host, leaked, front.before, storage.before = front.url.removeprefix("http://"), [], expire_and_redirect, log_in
        user.configure({"auths": {host: {"auth": basic("writer")}}})
        tokens.issued.clear()
        url = user.push(new_repository(host))
        assert len(tokens.issued) == 2
        user.fetch(url)
        assert set(leaked) == {None}
        storage.before = lambda request: (401, {"WWW-Authenticate": f'Bearer realm="{storage.url}/token"'}, b"")
        user.is_refused(url, "the server that the registry redirects to returned HTTP 401")
        assert not [request for request in storage.requests if "/token" in request.path]


def test_a_password_is_not_sent_to_a_token_server_with_no_tls(user, tokens, monkeypatch):
    monkeypatch.setattr(authentication, "is_loopback", lambda url: False)
    user.is_refused(new_repository(tokens.host), "names a token server with no TLS")


@pytest.mark.parametrize(
    ("config", "helper", "message"),
    [
        ({"credsStore": "absent"}, "", "`docker-credential-absent`, which .* names, cannot be run"),
        ({"credsStore": "test"}, f"echo {PASSWORD}; echo {PASSWORD} >&2; exit 1", "failed. To see why, run"),
        ({"credsStore": "test"}, f"echo {PASSWORD}", "failed. To see why, run"),
        ({"auths": PASSWORD}, "", "config.json is invalid"),
        ({"auths": {"HOST": {"auth": PASSWORD}}}, "", "is not USER:PASSWORD in base64"),
        ({"auths": {"HOST": {"registrytoken": f"{PASSWORD}\n"}}}, "", "the token is missing or invalid"),
    ],
)
def test_a_broken_config_or_helper_is_named_and_not_quoted(user, tokens, capfd, config, helper, message):
    user.configure(json.loads(json.dumps(config).replace("HOST", tokens.host)), helper)
    user.is_refused(new_repository(tokens.host), message)
    assert PASSWORD not in "".join(capfd.readouterr())


def test_docker_hubs_entry_is_found_in_a_file_with_a_bom_and_no_other_hosts_is_used(user, tmp_path):
    config = {"auths": {"https://index.docker.io/v1/": {"auth": basic("me", "a:b")}}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert (find_credentials(DOCKER_HUB), find_credentials("localhost")) == (Credentials("me", "a:b"), None)
