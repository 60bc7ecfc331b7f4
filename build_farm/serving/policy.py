"""How a process serves, and the environment variables that carry that to its children."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import fields, replace

from build_farm.model.errors import UsageError
from build_farm.store.store import Location
from build_farm.store.trust import VARIABLE, Keys, key_sources

OnMiss: TypeAlias = Literal["error", "compile"]
# `record` and `check` describe a virtual GPU to their command in this variable.
VIRTUAL_GPU = "BUILD_FARM_VIRTUAL_GPU"
# The target whose captured files a process restores as Python starts. It is empty if its releases have none.
CAPTURE_TARGET = "BUILD_FARM_CAPTURE_TARGET"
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
    no_autotune: bool = False
    defer_warmup: bool = False
    metrics: bool = False

    def allows(self, module: str) -> bool:
        return any(fnmatchcase(module, name) or module.startswith(f"{name}.") for name in self.allow)

    @property
    def strict(self) -> bool:
        return bool(self.releases) and self.on_miss == "error"


# Each has the variable `BUILD_FARM_` and its name in capitals.
_SWITCHES = tuple(field.name for field in fields(Policy) if field.type is bool)


def amend(
    policy: Policy,
    refs: Sequence[str],
    store: Location,
    *,
    on_miss: str | None = None,
    allow: Sequence[str] = (),
    miss_log: str | os.PathLike[str] | None = None,
    trust: Keys = None,
    **switches: bool | None,
) -> Policy:
    """Add releases to a policy, and override each setting that is not None."""
    changes: dict[str, Any] = {
        "releases": (*policy.releases, *(Source(ref, os.fspath(store) if store else None) for ref in refs)),
        "on_miss": on_miss and _parse_on_miss(on_miss, "on_miss"),
        "allow": tuple(dict.fromkeys([*policy.allow, *([allow] if isinstance(allow, str) else allow)])),
        "miss_log": miss_log and os.path.abspath(miss_log),
        "trust": None if trust is None else key_sources(trust),
        **switches,
    }
    return replace(policy, **{name: value for name, value in changes.items() if value is not None})


def to_environment(policy: Policy) -> dict[str, str]:
    def encode(source: Source) -> str:
        return f"{source.ref}@{source.store.replace('%', '%25').replace(',', '%2C')}" if source.store else source.ref

    return {
        "BUILD_FARM_RELEASE": ",".join(map(encode, policy.releases)),
        "BUILD_FARM_ON_MISS": policy.on_miss,
        "BUILD_FARM_ALLOW": ",".join(policy.allow),
        "BUILD_FARM_MISS_LOG": policy.miss_log,
        "BUILD_FARM_RECORD": policy.record,
        **{f"BUILD_FARM_{name.upper()}": str(int(getattr(policy, name))) for name in _SWITCHES},
    } | ({VARIABLE: os.pathsep.join(policy.trust)} if policy.trust else {})


def from_environment(env: Mapping[str, str]) -> Policy:
    def items(name: str) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, env.get(name, "").split(","))))

    def flag(name: str) -> Any:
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
        allow=items("BUILD_FARM_ALLOW"),
        miss_log=path("BUILD_FARM_MISS_LOG"),
        record=path("BUILD_FARM_RECORD"),
        trust=key_sources(None, env),
        **{name: flag(f"BUILD_FARM_{name.upper()}") for name in _SWITCHES},
    )


def _parse_on_miss(text: str, what: str) -> OnMiss:
    if text not in ("error", "compile"):
        raise UsageError(f"invalid {what} {text!r}: use `error` or `compile`.")
    return "error" if text == "error" else "compile"
