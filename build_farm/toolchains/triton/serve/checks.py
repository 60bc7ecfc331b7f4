"""Preflight: compares this machine's Triton and kernels with a release's. It imports users' modules."""

import importlib
from collections.abc import Iterator, Sequence

import triton

from build_farm.model.release import Shard
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog
from build_farm.serving.preflight import STALE, UNCHECKED, compare_compiler
from build_farm.toolchains.common.packages import toolchain_of
from build_farm.toolchains.triton import SPEC
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.launches import kernels_in


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield compare_compiler(SPEC.title, toolchain_of("triton"), triton.__version__, catalog)
    sources: dict[tuple[str, str], set[str]] = {}
    for shard in shards:
        sources.setdefault((shard.kernel.module, shard.kernel.name), set()).add(shard.kernel.source)
    for (module, name), digests in sorted(sources.items()):
        yield _kernel(module, name, digests)


def _kernel(module: str, name: str, digests: set[str]) -> Finding:
    subject = f"{module}:{name}"
    try:
        imported = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return Finding(subject, "mismatch", f"cannot be imported ({type(error).__name__}: {error}); check PYTHONPATH")
    current = {identify(jit).digest for _, jit in kernels_in(imported) if jit.__name__ == name}
    if current & digests:
        return Finding(subject, "ok", "")
    if current:
        return Finding(subject, "mismatch", STALE)
    with open(imported.__file__ or "", "rb") as file:
        if f"def {name}(".encode() in file.read():
            return Finding(subject, "unchecked", UNCHECKED)
    return Finding(subject, "mismatch", "the module has no such kernel")
