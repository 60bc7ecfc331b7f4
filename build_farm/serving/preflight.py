"""Whether this machine can serve a release. Users' modules are imported in a child process."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.analysis.tuning import timed
from build_farm.model.abi import HostFiles
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import LaunchError, listing
from build_farm.model.release import HostCall, Shard, Variant
from build_farm.model.results import Finding, FindingStatus
from build_farm.runtime.catalog import Catalog
from build_farm.serving.activation import variables
from build_farm.serving.host import captures, host_code
from build_farm.serving.host_functions import Resolver, replayable
from build_farm.serving.policy import Policy, Source, from_environment
from build_farm.serving.server import Servers
from build_farm.serving.session import SESSION

# For the imports, or for any one check after them.
STEP_SECONDS = 600
# Details of a kernel's finding, for every toolchain.
STALE = "stale: its source, a helper or a value that it reads has changed since the build"
UNCHECKED = "it is made at run time, and is checked at its first launch"

# A status and its detail.
Verdict = tuple[FindingStatus, str]


class VariantFinding(Finding, frozen=True):
    """A finding about the one variant that `variant_key` names."""

    variant: str = ""
    # Variables that a replay needs in order to have the build's settings for speed. None unsets one.
    env: Mapping[str, str | None] = {}

    @classmethod
    def of(cls, shard: Shard, variant: Variant, status: FindingStatus, detail: str = "") -> "VariantFinding":
        return cls(str(shard.kernel), status, detail, variant_key(shard, variant))


class Check(Struct, frozen=True):
    """What is known of one variant."""

    finding: VariantFinding
    shard: Shard
    variant: Variant
    # The host call and the point that launch it, if this machine has that function and may call it.
    replay: tuple[HostCall, int] | None

    def settled(self, status: FindingStatus, detail: str) -> "Check":
        return replace(self, finding=replace(self.finding, status=status, detail=detail))

    def unchecked(self, why: str) -> "Check":
        return self.settled("unchecked", f"{self.finding.detail} ({why})")


class _Line(Struct, frozen=True, omit_defaults=True):
    """One line of the child's answer. An empty one is the last."""

    finding: VariantFinding | None = None
    # For each host call that can be replayed, by its fingerprint: the call with its files located.
    calls: dict[str, HostCall] | None = None


def variant_key(shard: Shard, variant: Variant) -> str:
    return fingerprint(str(shard.kernel), shard.kernel.source, shard.environment, variant.specialization.key)


def check_machine(
    catalog: Catalog, python_path: Sequence[str], sources: bool, allow_host_code: bool
) -> tuple[list[Finding], list[Check]]:
    """Return the findings about the GPUs, code objects and compilers, and the check of each variant."""
    try:
        devices = range(catalog.context.driver.device_count())
    except LaunchError as error:
        return [Finding("GPU", "mismatch", str(error))], []
    findings, checks, first_of_target = [], [], dict[str, int]()
    for device in devices:
        try:
            first_of_target.setdefault(target := catalog.shards_for(device)[0].target, device)
            findings.append(Finding(f"GPU {device}", "ok", target))
        except LaunchError as error:
            findings.append(Finding(f"GPU {device}", "mismatch", str(error)))
    policy = Policy(allow_host_code=allow_host_code or from_environment(os.environ).allow_host_code)
    for device in first_of_target.values():
        shards = list(map(catalog.shard, catalog.shards_for(device)))
        findings += _tuning_findings(shards)
        variants = {variant_key(shard, variant): (shard, variant) for shard in shards for variant in shard.variants}
        for shard, variant in variants.values():  # Verify here, so that damage raises an error instead of a finding.
            for digest in variant.built.blobs:
                catalog.blob(digest, shard.target)
        calls: dict[str, HostCall] = {}
        for line in _ask_child(catalog, device, python_path, sources, policy):
            calls |= line.calls or {}
            if (finding := line.finding) and finding.variant:
                shard, variant = variants[finding.variant]
                replay = _replay_of(shard, variant, calls) if finding.status == "unchecked" else None
                checks.append(Check(finding, shard, variant, replay))
            elif finding:
                findings.append(Finding(finding.subject, finding.status, finding.detail))
    return list(dict.fromkeys(findings)), checks


def _tuning_findings(shards: Sequence[Shard]) -> Iterator[Finding]:
    policy = from_environment(os.environ)
    for shard in shards:
        variants = (variant.specialization for variant in shard.variants)
        if item := timed(shard.kernel, shard.target, shard.tuner, variants, shard.winners):
            is_refused = item.always and policy.no_autotune and not policy.allows(shard.kernel.module)
            yield Finding(f"autotuning of {item.kernel}", "mismatch" if is_refused else "ok", str(item))


def _replay_of(shard: Shard, variant: Variant, calls: dict[str, HostCall]) -> tuple[HostCall, int] | None:
    for origin in variant.origins:
        # Host code launches the config that failed, and never its fallback.
        is_launched = origin.entry in shard.calls and not origin.fallback
        if is_launched and origin.point is not None and (call := calls.get(fingerprint(shard.calls[origin.entry]))):
            return call, origin.point
    return None


def kernel_findings(checks: Iterable[Check]) -> list[Finding]:
    """One finding for each kernel: that of its worst variants."""
    by_kernel: dict[str, dict[str, list[VariantFinding]]] = {}
    for check in checks:
        by_kernel.setdefault(check.finding.subject, {}).setdefault(check.shard.environment, []).append(check.finding)
    findings = []
    for subject, by_env in sorted(by_kernel.items()):
        of_envs = list(map(worst, by_env.values()))
        # A machine has one environment, so it cannot match what was built for each of several.
        if {"ok", "mismatch"} <= {finding.status for finding in of_envs}:
            detail = "it matches what was built with one `env`, and not what was built with another"
            of_envs = [VariantFinding(subject, "unchecked", detail)]
        finding = worst(of_envs)
        findings.append(Finding(subject, finding.status, finding.detail))
    return findings


def worst(findings: Sequence[VariantFinding]) -> VariantFinding:
    """Join findings about one subject."""
    status = max((finding.status for finding in findings), key=("ok", "unchecked", "mismatch").index)
    details = [finding.detail for finding in findings if finding.status == status and finding.detail]
    return replace(findings[0], status=status, detail=listing(details, 3, "; ") if details else "")


def _ask_child(catalog: Catalog, device: int, python_path: Sequence[str], sources: bool, policy: Policy) -> list[_Line]:
    env = dict(os.environ, PYTHONPATH=os.pathsep.join([*python_path, os.environ.get("PYTHONPATH", "")]))
    env |= variables(replace(policy, releases=(Source(catalog.digest, catalog.location),)), env)
    # In memory, since a deploy job may have no folder that it can write.
    with open(os.memfd_create("findings"), "rb") as answer, open(os.memfd_create("errors"), "rb") as errors:
        arguments = [device, int(sources), answer.fileno()]
        command = [sys.executable, "-m", "build_farm.startup.preflight_child", *map(str, arguments)]
        child = subprocess.Popen(command, env=env, pass_fds=[answer.fileno()], stdout=subprocess.DEVNULL, stderr=errors)
        code = _wait_while_it_answers(child, answer)
        answer.seek(0)
        if (data := answer.read()).endswith(b"\n{}\n"):
            return msgspec.json.Decoder(_Line).decode_lines(data)
        errors.seek(0)
        last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    why = f"an import or a check took over {STEP_SECONDS} s" if code is None else last_line or f"exit code {code}"
    return [_Line(VariantFinding("compilers and kernel sources", "mismatch", why))]


def _wait_while_it_answers(child: subprocess.Popen[bytes], answer: BinaryIO) -> int | None:
    """Return the child's exit code, or None if it fell silent. A large release may take any time in all."""
    written = -1
    try:
        while written < (written := os.fstat(answer.fileno()).st_size):
            with suppress(subprocess.TimeoutExpired):
                return child.wait(STEP_SECONDS)
        return None
    finally:
        child.kill()
        child.wait()


def run_child(servers: Servers, resolve: Resolver) -> None:
    """Write the findings about one device for the parent. `resolve` imports a `MODULE:NAME`."""
    device, sources, descriptor = map(int, sys.argv[1:])
    with open(descriptor, "wb") as answer:
        for line in chain(_answer(servers, resolve, device, bool(sources)), [_Line()]):
            answer.write(msgspec.json.encode(line) + b"\n")
            answer.flush()


def _answer(servers: Servers, resolve: Resolver, device: int, sources: bool) -> Iterator[_Line]:
    # From the environment, since a store's URL may hold a password, and anyone can read a command line.
    (source,) = (policy := from_environment(os.environ)).releases
    SESSION.policy = replace(SESSION.policy, allow_host_code=policy.allow_host_code)
    catalog = Catalog(source.ref, source.store)
    shards = list(map(catalog.shard, catalog.shards_for(device)))
    subject, SESSION.servers = f"code objects for {shards[0].target}", servers
    try:
        catalog.context.driver.set_device(device)
        loaded = catalog.preload(device, SESSION.load_host if sources else None)
        yield _Line(VariantFinding(subject, "ok", f"{loaded:,} verified and loaded"))
    except LaunchError as error:
        yield _Line(VariantFinding(subject, "mismatch", str(error)))
    if not sources:
        return
    for code in host_code.find(None, shards[0].target, [catalog]):
        why = code.refusal or captures.why_stale(code)
        detail = why or f"{len(code.files):,} verified"
        yield _Line(VariantFinding(f"host code of {code.entry}", "mismatch" if why else "ok", detail))
    # A host function's module may make kernels, or change a setting, so these come first.
    calls = {fingerprint(call): call for shard in shards for call in shard.calls.values()}
    yield _Line(calls={key: here for key, call in calls.items() if (here := replayable(call, resolve))})
    used = {shard.kernel.toolchain for shard in shards}
    for name in sorted(used - {*servers}):
        yield _Line(VariantFinding(name, "mismatch", "unknown toolchain; upgrade build-farm"))
    for name, server in servers.items():
        if server and (its_shards := [shard for shard in shards if _is_for(name, shard)]):
            for finding in server.preflight(catalog, its_shards):
                yield _Line(VariantFinding(*msgspec.structs.astuple(finding)))


def _is_for(toolchain: str, shard: Shard) -> bool:
    """Whether a toolchain's server uses a shard: it holds its kernels, or host code in a folder of its name."""
    launches = (variant.built.launch for variant in shard.variants[:1])
    return toolchain in (shard.kernel.toolchain, *(it.folder for it in launches if isinstance(it, HostFiles)))


def speed_note(names: Collection[str]) -> str:
    return f"it was built with another {listing(names)}, which changes only its speed" if names else ""
