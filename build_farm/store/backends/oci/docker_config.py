"""A registry's credentials, from Docker's config.json and its credential helpers. No error quotes either."""

import os
import subprocess
from base64 import b64decode
from codecs import BOM_UTF8

import msgspec
from msgspec import Struct, field

from build_farm.model.errors import StoreError
from build_farm.store.backends.directory import Directory

DOCKER_HUB = "registry-1.docker.io"
_HUB_ALIASES = ("docker.io", "index.docker.io")
_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 120


class Credentials(Struct, frozen=True):
    username: str = ""
    password: str = ""
    # An OAuth refresh token, for the token server.
    identitytoken: str = ""
    # A bearer token, for the registry itself.
    registrytoken: str = ""

    def __repr__(self) -> str:
        return "Credentials(…)"


class _Entry(Credentials, frozen=True):
    # USER:PASSWORD in base64.
    auth: str = ""


class _Config(Struct, frozen=True):
    auths: dict[str, _Entry] | None = None
    helpers: dict[str, str] | None = field(name="credHelpers", default=None)
    default_helper: str | None = field(name="credsStore", default=None)


class _HelperOutput(Struct, frozen=True, rename="pascal"):
    username: str
    secret: str


def canonical_host(address: str) -> str:
    """Return HOST[:PORT] of a registry's address, which may be a URL."""
    host = address.rpartition("://")[2].partition("/")[0].lower()
    return DOCKER_HUB if host in _HUB_ALIASES else host


def config_path() -> str:
    return os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")


def find_credentials(host: str) -> Credentials | None:
    """Ask the host's own helper, else the default helper, and then look in `auths`."""
    path = config_path()
    text = (Directory(os.path.dirname(path)).read("config.json") or b"").removeprefix(BOM_UTF8)
    try:
        config = msgspec.json.decode(text.strip() or b"{}", type=_Config)
    except (msgspec.DecodeError, UnicodeError) as error:
        why = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise StoreError(f"{path} is invalid: {why}. Fix it, or remove it and run `docker login {host}`.") from None
    helpers = {canonical_host(address): name for address, name in (config.helpers or {}).items()}
    if (helper := helpers.get(host, config.default_helper)) and (credentials := _ask_helper(helper, host)):
        return credentials
    auths = config.auths or {}
    entry = auths.get(host) or next((it for address, it in auths.items() if canonical_host(address) == host), _Entry())
    username, password = entry.username, entry.password
    if entry.auth:
        try:
            username, password = b64decode(entry.auth).decode().split(":", 1)
        except ValueError:
            why = "is not USER:PASSWORD in base64"
            raise StoreError(f"{path}: the `auth` of {host} {why}. Run `docker login {host}` again.") from None
    credentials = Credentials(username, password, entry.identitytoken, entry.registrytoken)
    return None if credentials == Credentials() else credentials


def _ask_helper(name: str, host: str) -> Credentials | None:
    program, server = f"docker-credential-{name}", _HUB_KEY if host == DOCKER_HUB else host
    what = f"the credential helper `{program}`, which {config_path()} names,"
    try:
        done = subprocess.run([program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS)
        if done.returncode and b"credentials not found" in done.stdout + done.stderr:
            return None
        done.check_returncode()
        output = msgspec.json.decode(done.stdout, type=_HelperOutput)
    except OSError as error:
        raise StoreError(f"{what} cannot be run: {error.strerror}. Install it, or remove it there.") from None
    except (subprocess.SubprocessError, msgspec.DecodeError, ValueError):
        raise StoreError(f"{what} failed. To see why, run `echo {server} | {program} get`.") from None
    if not output.secret:
        return None
    if output.username == "<token>":
        return Credentials(identitytoken=output.secret)
    return Credentials(output.username, output.secret)
