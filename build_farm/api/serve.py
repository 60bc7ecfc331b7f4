"""Running unmodified programs on releases."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from msgspec.structs import replace

from build_farm.api.build import as_list
from build_farm.model.errors import UsageError
from build_farm.serving import activation
from build_farm.serving.policy import VIRTUAL_GPU, OnMiss, amend, from_environment
from build_farm.serving.session import SESSION
from build_farm.serving.statistics import Counts, KernelCounts
from build_farm.store.store import Location
from build_farm.store.trust import Keys
from build_farm.toolchains.registry import TOOLCHAINS

if TYPE_CHECKING:
    from build_farm.model.results import Checked, Diagnosis, Finding, Recorded
    from build_farm.runtime.ops.op import Op
    from build_farm.serving.server import Servers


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
    log_inexact: bool | None = None,
    allow_host_code: bool | None = None,
    no_cpp_compiles: bool | None = None,
    no_autotune: bool | None = None,
    defer_warmup: bool | None = None,
    metrics: bool | None = None,
) -> None:
    """Serve every JIT launch of this process and its children from a release.

    A second call adds a release, which then comes first. Settings apply to the whole process: an omitted one
    keeps its value, and `allow` adds to the list.
    """
    policy = amend(
        activation.current_policy(),
        [ref],
        store,
        on_miss=on_miss,
        exact=exact,
        allow=allow,
        preload=preload,
        miss_log=miss_log,
        trust=trust,
        log_inexact=log_inexact,
        no_autotune=no_autotune,
        defer_warmup=defer_warmup,
        metrics=metrics,
        allow_host_code=allow_host_code,
        no_cpp_compiles=no_cpp_compiles,
    )
    activation.activate(policy, servers())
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
    log_inexact: bool | None = None,
    allow_host_code: bool | None = None,
    no_cpp_compiles: bool | None = None,
    no_autotune: bool | None = None,
    defer_warmup: bool | None = None,
    metrics: bool | None = None,
) -> dict[str, str]:
    """Return this process's environment, changed so that a Python program started in it is served from `refs`."""
    policy = amend(
        from_environment(os.environ),
        as_list(refs),
        store,
        on_miss=on_miss,
        exact=exact,
        allow=allow,
        preload=preload,
        miss_log=miss_log,
        trust=trust,
        log_inexact=log_inexact,
        no_autotune=no_autotune,
        defer_warmup=defer_warmup,
        metrics=metrics,
        allow_host_code=allow_host_code,
        no_cpp_compiles=no_cpp_compiles,
    )
    return dict(os.environ) | activation.program_variables(policy, os.environ)


def preload() -> int:
    """Load all that the active releases hold for the current device, and return the number of code objects."""
    if not SESSION.catalogs:
        activate_from_environment()
    if not SESSION.catalogs:
        raise UsageError("no release is active: call build_farm.activate first.")
    return SESSION.preload(SESSION.context.device())


def counts() -> Counts:
    """Count this process's launches so far: `hits`, `inexact_hits`, `misses` and `allowed`."""
    return SESSION.statistics.total()


def kernel_counts() -> dict[str, KernelCounts]:
    """The same counts for each kernel, by its `MODULE:NAME`, with `load_seconds`."""
    return SESSION.statistics.by_kernel()


def record(
    command: Sequence[str],
    to: str | os.PathLike[str],
    *,
    targets: Sequence[str] = (),
    native_ops: Sequence[str] = (),
    gpu: Mapping[str, Any] | None = None,
) -> "Recorded":
    """Run `command`, and add each variant and autotune winner that it and its children use to the file `to`.

    With `targets`, it runs on a virtual GPU of each, which `gpu` describes with the keys of `define_targets`.
    """
    from build_farm.serving.subprocesses import record_command
    from build_farm.serving.virtual_targets import GpuOptions

    return record_command(command, to, GpuOptions(as_list(targets), as_list(native_ops), gpu or {}))


def check(
    refs: str | Sequence[str],
    command: Sequence[str],
    *,
    targets: Sequence[str],
    store: Location = None,
    exact: bool | None = None,
    allow: Sequence[str] = (),
    trust: Keys = None,
    no_autotune: bool | None = None,
    defer_warmup: bool | None = None,
    native_ops: Sequence[str] = (),
    gpu: Mapping[str, Any] | None = None,
    stdout: IO[Any] | None = None,
    allow_host_code: bool | None = None,
    no_cpp_compiles: bool | None = None,
) -> "Checked":
    """Run `command` on a virtual GPU of each target, and list the launches that the releases would not serve."""
    from build_farm.serving.subprocesses import check_command
    from build_farm.serving.virtual_targets import GpuOptions

    if not (refs and targets):
        raise UsageError("name at least one release and one target.")
    policy = replace(from_environment(os.environ), releases=())
    policy = amend(
        policy,
        as_list(refs),
        store,
        exact=exact,
        allow=allow,
        trust=trust,
        no_autotune=no_autotune,
        defer_warmup=defer_warmup,
        allow_host_code=allow_host_code,
        no_cpp_compiles=no_cpp_compiles,
    )
    return check_command(command, policy, GpuOptions(as_list(targets), as_list(native_ops), gpu or {}), stdout)


def preflight(
    ref: str,
    *,
    store: Location = None,
    python_path: Sequence[str] = (),
    sources: bool = True,
    allow_host_code: bool = False,
) -> "list[Finding]":
    """Check every GPU, load every code object, and, if `sources`, compare the compilers, settings and kernels.

    With `sources` it imports modules and calls host functions that the release names, so trust the release.
    """
    from build_farm.builder.verification.preflight import run_preflight

    return run_preflight(ref, store, as_list(python_path), sources, allow_host_code)


def doctor(*, store: Location = None) -> "list[Diagnosis]":
    """Report this machine's driver, GPUs, compilers and store, and what would keep it from serving."""
    from build_farm.builder.verification.doctor import diagnose

    return diagnose(store)


def register_op(op: "Op", namespace: str = "build_farm") -> tuple[Any, Any]:
    """Define `torch.ops.NAMESPACE.NAME`, which allocates, and `NAME_out`, which writes in place. Return both."""
    from build_farm.runtime.ops.torch_ops import define_custom_ops

    return define_custom_ops(op, namespace)


def activate_from_environment() -> None:
    activation.activate(activation.current_policy(), servers())


def emulate_from_environment() -> None:
    """Put this process on the virtual GPU that `record` or `check` has described."""
    from build_farm.serving.host import cpp_compiles
    from build_farm.serving.virtual_program import ProgramTracer, machine_in
    from build_farm.toolchains.common.import_hooks import when_imported
    from build_farm.toolchains.common.imports import import_object

    tracer = ProgramTracer(machine_in(os.environ), import_object)
    when_imported("torch", tracer.emulate_torch)
    cpp_compiles.install(tracer)
    for server in filter(None, (spec.server() for spec in TOOLCHAINS.values())):
        server.emulate(tracer)


def servers() -> "Servers":
    """On the virtual GPU there are none, since nothing may be loaded or launched."""
    return {} if os.environ.get(VIRTUAL_GPU) else {name: spec.server() for name, spec in TOOLCHAINS.items()}
