"""Preflight: whether a release's graph entries would hit with this machine's torch, GPU and variables."""

import importlib
from collections.abc import Iterator

from build_farm._patch import UnsupportedVersionError, is_supported
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog

_SUBJECT = "torch.compile's graph entries"


def findings(catalog: Catalog, target: str) -> Iterator[Finding]:
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        yield Finding(_SUBJECT, "mismatch", f"torch cannot be imported ({error})")
        return
    if not is_supported(torch):
        yield Finding(_SUBJECT, "mismatch", str(UnsupportedVersionError("torch")))
        return
    from build_farm.toolchains.inductor.serve import graph_keys, host_files

    # There are none if the host code is refused, which has a finding of its own.
    if recorded := host_files.files_of((catalog,), target, graph_keys.PREFIX):
        importlib.import_module("torch._inductor.codecache")
        difference = graph_keys.difference(recorded, graph_keys.current(), is_program=False)
        detail = f"they would miss: {difference}" if difference else f"torch {torch.__version__}"
        yield Finding(_SUBJECT, "mismatch" if difference else "ok", detail)
