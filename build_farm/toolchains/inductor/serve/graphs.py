"""Graph entries: those of torch's FX graph cache and AOTAutograd cache. They are pickles, and so host code."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch

from build_farm._patch import patch, private
from build_farm.model.encoding import digest_of, fingerprint, hex_of
from build_farm.serving.session import SESSION
from build_farm.toolchains.inductor.serve import graph_keys, host_files

# The folder for each cache, by its class and by the name of its artifacts.
_FOLDERS = {"FxGraphCache": "fxgraph", "AOTAutogradCache": "aotautograd"}
_ARTIFACTS = {"inductor": "fxgraph", "aot_autograd": "aotautograd"}


def patch_caches(codecache: Any) -> None:
    def iterate_over_candidates(cache: Any, local: bool, remote: Any, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        """Yield the releases' entries first. torch stops at the first one whose guards hold."""
        folder = _FOLDERS.get(cache.__name__)
        if SESSION.policy.record:
            content = graph_keys.current().content
            host_files.record(graph_keys.PREFIX + hex_of(digest_of(content))[:16], content)
        for path in host_files.restored(f"{folder}/{key}/"):
            content = path.read_bytes()
            if (entry := _unpickled(content)) is not None:
                yield entry, content, True
        _explain_miss(is_fx_graph=folder == "fxgraph")
        yield from candidates.__func__(cache, local, remote, key)

    def record_artifact(kind: str, key: str, content: Any) -> None:
        """torch calls this for each entry that it saves or hits."""
        record(kind, key, content)
        if SESSION.policy.record and kind in _ARTIFACTS and content and (entry := _unpickled(content)) is not None:
            # With dynamic shapes, one key has an entry for each set of guards.
            host_files.record(f"{_ARTIFACTS[kind]}/{key}/{hex_of(fingerprint(entry.guards_expr))[:16]}", content)

    candidates = patch(
        private(codecache, "GuardedCache"), "iterate_over_candidates", classmethod(iterate_over_candidates)
    )
    manager = private(torch.compiler, "_cache.CacheArtifactManager")
    record = patch(manager, "record_artifact", staticmethod(record_artifact))


def _unpickled(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except Exception as error:  # It may name any class of the program's.
        SESSION.warn_once(f"cannot load a graph entry of torch.compile: {type(error).__name__}: {error}")
        return None


def _explain_miss(*, is_fx_graph: bool) -> None:
    if not (recorded := host_files.restored(graph_keys.PREFIX)):
        return
    if difference := graph_keys.difference(recorded, graph_keys.current(), is_program=True):
        SESSION.warn_once(f"the release's graph entries miss, so torch.compile generates code: {difference}.")
    elif is_fx_graph:  # AOTAutograd saves no entry for a graph whose backward pass never ran.
        why = "this graph, or the shapes, types or device of its inputs, was not recorded"
        SESSION.warn_once(f"a graph entry is missing, so torch.compile generates code: {why}.")
