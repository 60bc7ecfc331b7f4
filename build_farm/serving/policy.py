"""How a process serves, and the environment variables that carry that to its children."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.errors import UsageError
from build_farm.store.store import Location
from build_farm.store.trust import VARIABLE, Keys, key_sources

OnMiss: TypeAlias = Literal["error", "compile"]
# `record` and `check` describe a virtual GPU to their command in this variable.
VIRTUAL_GPU = "BUILD_FARM_VIRTUAL_GPU"
# A file that `record` makes, and that a process removes if it loses a line: that works even on a full disk.
RECORD_INTACT = "BUILD_FARM_RECORD_INTACT"


class Source(Struct, frozen=True):
    ref: str
    store: str | None


class Policy(Struct, frozen=True):
    releases: tuple[Source, ...] = ()
    on_miss: OnMiss = "error"
    exact: bool = False
    allow: tuple[str, ...] = ()
    preload: bool = False
    miss_log: str = ""
    record: str = ""
    trust: tuple[str, ...] = ()
    log_inexact: bool = False
    allow_host_code: bool = False
    no_cpp_compiles: bool = False

    def allows(self, module: str) -> bool:
        return any(fnmatchcase(module, name) or module.startswith(f"{name}.") for name in self.allow)

    @property
    def strict(self) -> bool:
        return bool(self.releases) and self.on_miss == "error"


def amend(
    policy: Policy,
    refs: Sequence[str],
    store: Location,
    on_miss: str | None,
    exact: bool | None,
    allow: Sequence[str],
    preload: bool | None,
    miss_log: str | os.PathLike[str] | None,
    trust: Keys,
    log_inexact: bool | None,
    allow_host_code: bool | None = None,
    no_cpp_compiles: bool | None = None,
) -> Policy:
    """Add releases to a policy, and override each setting that is not None."""
    changes: dict[str, Any] = {
        "releases": (*policy.releases, *(Source(ref, os.fspath(store) if store else None) for ref in refs)),
        "on_miss": on_miss and _parse_on_miss(on_miss, "on_miss"),
        "exact": exact,
        "allow": tuple(dict.fromkeys([*policy.allow, *([allow] if isinstance(allow, str) else allow)])),
        "preload": preload,
        "miss_log": miss_log and os.path.abspath(miss_log),
        "log_inexact": log_inexact,
        "allow_host_code": allow_host_code,
        "no_cpp_compiles": no_cpp_compiles,
        "trust": None if trust is None else key_sources(trust),
    }
    return replace(policy, **{name: value for name, value in changes.items() if value is not None})


def to_environment(policy: Policy) -> dict[str, str]:
    def encode(source: Source) -> str:
        return f"{source.ref}@{source.store.replace('%', '%25').replace(',', '%2C')}" if source.store else source.ref

    return {
        "BUILD_FARM_RELEASE": ",".join(map(encode, policy.releases)),
        "BUILD_FARM_ON_MISS": policy.on_miss,
        "BUILD_FARM_EXACT": str(int(policy.exact)),
        "BUILD_FARM_ALLOW": ",".join(policy.allow),
        "BUILD_FARM_PRELOAD": str(int(policy.preload)),
        "BUILD_FARM_MISS_LOG": policy.miss_log,
        "BUILD_FARM_LOG_INEXACT": str(int(policy.log_inexact)),
        "BUILD_FARM_ALLOW_HOST_CODE": str(int(policy.allow_host_code)),
        "BUILD_FARM_NO_CPP_COMPILES": str(int(policy.no_cpp_compiles)),
        "BUILD_FARM_RECORD": policy.record,
    } | ({VARIABLE: os.pathsep.join(policy.trust)} if policy.trust else {})


def from_environment(env: Mapping[str, str]) -> Policy:
    def items(name: str) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, env.get(name, "").split(","))))

    def flag(name: str) -> bool:
        text = env.get(name, "").strip().lower()
        if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
            raise UsageError(f"invalid {name} {env[name]!r}: set it to 1 or 0.")
        return text in ("1", "true", "yes", "on")

    def path(name: str) -> str:
        return os.path.abspath(env[name]) if env.get(name) else ""

    pairs = (item.partition("@")[::2] for item in items("BUILD_FARM_RELEASE"))
    return Policy(
        tuple(Source(ref, store.replace("%2C", ",").replace("%25", "%") or None) for ref, store in pairs),
        _parse_on_miss(env.get("BUILD_FARM_ON_MISS") or "error", "BUILD_FARM_ON_MISS"),
        flag("BUILD_FARM_EXACT"),
        items("BUILD_FARM_ALLOW"),
        flag("BUILD_FARM_PRELOAD"),
        path("BUILD_FARM_MISS_LOG"),
        path("BUILD_FARM_RECORD"),
        key_sources(None, env),
        flag("BUILD_FARM_LOG_INEXACT"),
        flag("BUILD_FARM_ALLOW_HOST_CODE"),
        flag("BUILD_FARM_NO_CPP_COMPILES"),
    )


def _parse_on_miss(text: str, what: str) -> OnMiss:
    if text not in ("error", "compile"):
        raise UsageError(f"invalid {what} {text!r}: use `error` or `compile`.")
    return "error" if text == "error" else "compile"
