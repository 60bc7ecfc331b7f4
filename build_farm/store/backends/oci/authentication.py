"""Answering a registry's challenges: with a password, or with a token from the server that it names."""

import re
import threading
from collections.abc import Sequence
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from build_farm.model.errors import StoreError
from build_farm.store.backends.base import ForbiddenError
from build_farm.store.backends.http_client import HttpClient, Response, basic_auth, is_loopback, read_body
from build_farm.store.backends.oci.docker_config import Credentials, config_path, find_credentials
from build_farm.store.backends.ranges import request_error

_MAX_TOKEN_BYTES = 2**20


class _Token(Struct, frozen=True):
    token: str | None = None
    access_token: str | None = None


class Authenticator:
    """Holds the Authorization header for one repository. Credentials are looked up only once the registry asks."""

    def __init__(self, http: HttpClient, host: str, repository: str) -> None:
        self._http = http
        self._host = host
        self._repository = repository
        self._lock = threading.Lock()
        self._actions = {"pull"}
        self._challenges: Sequence[str] = ()
        self._header = ""
        self._has_credentials = False

    def header(self, action: str) -> str:
        """Return the header for an action, such as `push`. Some registries deny a narrower token with no challenge."""
        with self._lock:
            if action not in self._actions:
                self._actions.add(action)
                if self._header.startswith("Bearer "):
                    self._header = self._answer()
            return self._header

    def renew(self, rejected: str, challenges: Sequence[str]) -> bool:
        """Answer the challenges of a 401, unless another thread just did. Return whether there is a new header."""
        with self._lock:
            if self._header == rejected:
                self._challenges = challenges
                self._header = self._answer()
            return self._header != rejected

    def denial(self, status: int) -> str:
        """Explain a 401 or 403."""
        login = f"`docker login {self._host}`"
        if self._has_credentials:
            return f"the credentials are wrong, have expired or lack this right (HTTP {status}). Run {login} again."
        return f"access is denied (HTTP {status}), and {config_path()} has no credentials for it. Run {login}."

    def _answer(self) -> str:
        credentials = find_credentials(self._host)
        self._has_credentials = credentials is not None
        bearer = next((text for text in self._challenges if text.lower().startswith("bearer ")), None)
        if not bearer:
            return basic_auth(credentials.username, credentials.password) if credentials else ""
        fields = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', bearer)
        challenge = {name.lower(): quoted or bare for name, quoted, bare in fields}
        credentials = credentials or Credentials()
        token = credentials.registrytoken or self._request_token(challenge, credentials)
        if not re.fullmatch(r"[!-~]+", token):  # Or the HTTP library would quote it in an error.
            raise request_error("log in to", self._host, "the token is missing or invalid. Check the token server.")
        return f"Bearer {token}"

    def _request_token(self, challenge: dict[str, str], credentials: Credentials) -> str:
        def consume(response: Response) -> str:
            if response.status in (400, 401, 403):
                raise request_error("log in to", self._host, self.denial(response.status), ForbiddenError)
            if response.status != 200:
                why = f"its token server returned HTTP {response.status}. Check that server."
                raise request_error("log in to", self._host, why)
            try:
                answer = msgspec.json.decode(read_body(response, _MAX_TOKEN_BYTES, what), type=_Token)
            except (msgspec.DecodeError, UnicodeError):
                return ""
            return answer.token or answer.access_token or ""

        realm, what = challenge.get("realm", ""), f"a token for {self._host}"
        is_local = realm.startswith("http://") and is_loopback(realm) and is_loopback(f"//{self._host}")
        if not realm.startswith("https://") and not is_local:
            raise StoreError(f"{self._host} names a token server with no TLS. Fix the registry's `realm`.")
        own_scope = f"repository:{self._repository}:{','.join(sorted(self._actions))}"
        scopes = sorted({own_scope, *challenge.get("scope", "").split()})
        service = {"service": challenge["service"]} if "service" in challenge else {}
        if credentials.identitytoken:
            grant = {"grant_type": "refresh_token", "refresh_token": credentials.identitytoken}
            form = urlencode(service | grant | {"client_id": "build-farm", "scope": " ".join(scopes)}).encode()
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            return self._http.request("POST", realm, what, consume, headers, form)
        url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(service | {'scope': scopes}, doseq=True)}"
        login = {"Authorization": basic_auth(credentials.username, credentials.password)}
        return self._http.request("GET", url, what, consume, login if credentials.password else {})
