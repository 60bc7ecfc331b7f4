"""Activating releases in this process, and passing them on to its children."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from build_farm.model.errors import UsageError
from build_farm.runtime.catalog import Catalog
from build_farm.serving.policy import CAPTURE_TARGET, Policy, Source, from_environment, to_environment
from build_farm.serving.session import SESSION

if TYPE_CHECKING:
    from build_farm.serving.server import Servers

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")


def current_policy() -> Policy:
    return SESSION.policy if SESSION.catalogs else from_environment(os.environ)


def activate(policy: Policy, servers: "Servers") -> None:
    """Open the policy's releases, and hook every JIT. Do nothing if it has neither a release nor a recording."""
    if not (policy.releases or policy.record):
        return
    policy, SESSION.catalogs = open_releases(policy)
    if policy != SESSION.policy:  # Servers drop their caches when the policy is another object.
        SESSION.policy = policy
    SESSION.servers, SESSION.statistics.is_exported = servers, policy.metrics
    os.environ.update(variables(policy, os.environ))
    if policy.record or policy.no_cpp_compiles:
        from build_farm.serving.host import cpp_compiles

        cpp_compiles.install()
    if has_host_files(SESSION.catalogs):
        from build_farm.serving.host import captures

        captures.install()
    for server in filter(None, servers.values()):
        server.install()


def variables(policy: Policy, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `env` so that a Python program started in it follows `policy`."""
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path and path != _STARTUP]
    return to_environment(policy) | {"PYTHONPATH": os.pathsep.join([_STARTUP, *paths])}


def program_variables(policy: Policy, env: Mapping[str, str]) -> dict[str, str]:
    """Like `variables`, but open the releases first, and restore what they have captured."""
    policy, catalogs = open_releases(policy)
    if not has_host_files(catalogs):
        return variables(policy, env) | {CAPTURE_TARGET: ""}
    from build_farm.serving.host import captures

    return variables(policy, env) | captures.variables(policy, catalogs)


def has_host_files(catalogs: Sequence[Catalog]) -> bool:
    return any(ref.host_code == "files" for catalog in catalogs for ref in catalog.held())


def open_releases(policy: Policy) -> tuple[Policy, tuple[Catalog, ...]]:
    """Open each release and pin it to its digest, so that a child gets the same one even if the ref moves."""
    if policy.metrics and not importlib.util.find_spec("prometheus_client"):
        raise UsageError("metrics need prometheus_client: pip install prometheus-client")
    active = {Source(catalog.digest, catalog.location): catalog for catalog in SESSION.catalogs}
    catalogs: dict[Source, Catalog] = {}
    for source in policy.releases:
        is_verified = source in active and policy.trust == SESSION.policy.trust
        catalog = active[source] if is_verified else Catalog(source.ref, source.store, policy.trust or None)
        pinned = Source(catalog.digest, catalog.location)
        catalogs.pop(pinned, None)
        catalogs[pinned] = active.get(pinned, catalog)
        catalogs[pinned].signed_by = catalog.signed_by
    return replace(policy, releases=tuple(catalogs)), tuple(catalogs.values())
