"""Whether this machine's Triton kernels are those of a release. It imports users' modules."""

import importlib
from collections.abc import Iterator, Sequence

from build_farm.model.release import ShardRef
from build_farm.model.results import Finding
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.launches import kernels_in


def findings(shards: Sequence[ShardRef]) -> Iterator[Finding]:
    sources: dict[tuple[str, str], set[str]] = {}
    for shard in shards:
        sources.setdefault((shard.module, shard.name), set()).add(shard.source)
    for (module, name), digests in sorted(sources.items()):
        yield _kernel(module, name, digests)


def _kernel(module: str, name: str, digests: set[str]) -> Finding:
    subject = f"{module}:{name}"
    try:
        imported = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return Finding(subject, "mismatch", f"cannot be imported ({type(error).__name__}: {error}); check PYTHONPATH")
    found = {identify(jit).digest for _, jit in kernels_in(imported) if jit.__name__ == name}
    if found & digests:
        return Finding(subject, "ok", "")
    if found:
        return Finding(subject, "mismatch", "stale: its source, a helper or a constant has changed since the build")
    with open(imported.__file__ or "", "rb") as file:
        if f"def {name}(".encode() in file.read():
            return Finding(subject, "unchecked", "it is made at run time, and is checked at its first launch")
    return Finding(subject, "mismatch", "the module has no such kernel")
