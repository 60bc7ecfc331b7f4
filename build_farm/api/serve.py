"""Running unmodified programs on releases."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from build_farm.model.errors import UsageError
from build_farm.runtime.catalog import Catalog
from build_farm.serving.policy import OnMiss, Policy, Source, checked_on_miss, from_environment, to_environment
from build_farm.serving.session import SESSION, Counts
from build_farm.store.store import Location
from build_farm.store.trust import Keys, key_sources
from build_farm.toolchains.common.import_hooks import when_imported
from build_farm.toolchains.flydsl.serve import install as flydsl_activation

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")


def activate(
    ref: str,
    store: Location = None,
    *,
    on_miss: OnMiss | None = None,
    exact: bool | None = None,
    allow: Sequence[str] = (),
    preload: bool | None = None,
    miss_log: str | os.PathLike[str] | None = None,
    trust: Keys = None,
) -> None:
    """Serve every Triton and FlyDSL launch of this process and its children from a release.

    A second call adds a release, which then comes first. The settings are the process's: one that is left out
    stays as it was, and `allow` adds to the list.
    """
    current = SESSION.policy if SESSION.catalogs else from_environment(os.environ)
    _apply(_amended(current, [ref], store, on_miss, exact, allow, preload, miss_log, trust))
    if preload:
        SESSION.preload_once(SESSION.context.device())


def environment(
    refs: str | Sequence[str],
    store: Location = None,
    *,
    on_miss: OnMiss | None = None,
    exact: bool | None = None,
    allow: Sequence[str] = (),
    preload: bool | None = None,
    miss_log: str | os.PathLike[str] | None = None,
    trust: Keys = None,
) -> dict[str, str]:
    """This process's environment, changed so that a Python program started in it is served from `refs`."""
    named = [refs] if isinstance(refs, str) else refs
    policy = _amended(from_environment(os.environ), named, store, on_miss, exact, allow, preload, miss_log, trust)
    return dict(os.environ) | variables(_opened(policy)[0], os.environ)


def preload() -> int:
    """Load all that the active releases hold for the current device, and return the number of code objects."""
    if not SESSION.catalogs:
        activate_from_environment()
    if not SESSION.catalogs:
        raise UsageError("no release is active: call build_farm.activate first.")
    return SESSION.preload(SESSION.context.device())


def counts() -> Counts:
    """This process's launches so far: `hits`, `inexact_hits`, `misses` and `allowed`."""
    return msgspec.structs.replace(SESSION.counts)


def activate_from_environment() -> None:
    policy = SESSION.policy if SESSION.catalogs else from_environment(os.environ)
    if policy.releases or policy.record:
        _apply(policy)


def variables(policy: Policy, env: Mapping[str, str]) -> dict[str, str]:
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path and path != _STARTUP]
    return to_environment(policy) | {"PYTHONPATH": os.pathsep.join([_STARTUP, *paths])}


def _amended(
    policy: Policy,
    refs: Sequence[str],
    store: Location,
    on_miss: str | None,
    exact: bool | None,
    allow: Sequence[str],
    preload: bool | None,
    miss_log: str | os.PathLike[str] | None,
    trust: Keys,
) -> Policy:
    changes: dict[str, Any] = {
        "releases": (*policy.releases, *(Source(ref, os.fspath(store) if store else None) for ref in refs)),
        "on_miss": on_miss and checked_on_miss(on_miss, "on_miss"),
        "exact": exact,
        "allow": tuple(dict.fromkeys([*policy.allow, *([allow] if isinstance(allow, str) else allow)])),
        "preload": preload,
        "miss_log": miss_log and os.path.abspath(miss_log),
        "trust": None if trust is None else key_sources(trust),
    }
    return msgspec.structs.replace(policy, **{name: value for name, value in changes.items() if value is not None})


def _opened(policy: Policy) -> tuple[Policy, tuple[Catalog, ...]]:
    """Each release is pinned to its digest, so a child gets what its parent got, wherever the ref moves."""
    active = {Source(catalog.digest, catalog.location): catalog for catalog in SESSION.catalogs}
    catalogs: dict[Source, Catalog] = {}
    for source in policy.releases:
        is_checked = source in active and policy.trust == SESSION.policy.trust
        catalog = active[source] if is_checked else Catalog(source.ref, source.store, policy.trust or None)
        pinned = Source(catalog.digest, catalog.location)
        catalogs.pop(pinned, None)
        catalogs[pinned] = active.get(pinned, catalog)
    return msgspec.structs.replace(policy, releases=tuple(catalogs)), tuple(catalogs.values())


def _apply(policy: Policy) -> None:
    policy, SESSION.catalogs = _opened(policy)
    if policy != SESSION.policy:
        SESSION.policy = policy
    os.environ.update(variables(policy, os.environ))
    when_imported("triton", _install)
    flydsl_activation.activate()


def _install() -> None:
    from build_farm.toolchains.triton.serve.install import install

    install()
