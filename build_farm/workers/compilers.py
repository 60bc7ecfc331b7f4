"""The compilers of one build process, set up for its target."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from build_farm.model.encoding import digest_of
from build_farm.model.errors import NotImportableError, listing
from build_farm.model.manifest import CallEntry, Entry
from build_farm.toolchains.base import Binding
from build_farm.toolchains.common.import_hooks import when_imported
from build_farm.toolchains.common.imports import import_module, import_object
from build_farm.toolchains.registry import toolchain_named
from build_farm.trace.gpu import emulation
from build_farm.trace.results import Trace
from build_farm.trace.tracer import Tracer
from build_farm.workers.protocol import Site


class Compilers:
    def __init__(self, site: Site) -> None:
        self.target = site.target
        self._tracer = Tracer(site.target, import_object, site.native_ops)
        tools = Path(tempfile.mkdtemp(prefix="tools-"))  # In the zygote's scratch folder, which goes with it.
        os.environ["PATH"] = emulation.path_with_tools(self._tracer.gpu, tools)
        emulation.emulate_machine(self._tracer.gpu, tools, site.native_ops)
        self.by_name = {name: toolchain_named(name).compiler()(self._tracer) for name in site.toolchains}
        for compiler in self.by_name.values():
            compiler.tools = site.tools
        when_imported("torch", self._tracer.emulate_torch)

    def expand(self, entry: Entry) -> Sequence[Binding]:
        """Raises NotImportableError if the entry names no kernel."""
        owner = next((compiler for compiler in self.by_name.values() if compiler.owns(entry)), None)
        if owner is None:
            cause = f"`{entry.kernel}` is a {type(import_object(entry.kernel)).__name__}, not a kernel"
            decorators = listing(mark for name in self.by_name for mark in toolchain_named(name).decorators)
            raise NotImportableError(cause, f"name a function under one of {decorators}", "invalid-value")
        return [replace(binding, symbols=binding.symbols + _setup_digests(entry)) for binding in owner.expand(entry)]

    def trace(self, entry: CallEntry, points: range) -> Trace:
        """Call the entry's host function at the first of these points, and at more until some seconds have passed."""
        function = import_object(entry.kernel)
        is_kernel = any(compiler.is_device_function(function) for compiler in self.by_name.values())
        if is_kernel or not callable(function):
            cause = f"`{entry.kernel}` is a {'kernel' if is_kernel else type(function).__name__}, not a host function"
            raise NotImportableError(cause, "name the function that launches it", "invalid-value")
        trace = self._tracer.trace(entry, points)
        for variant in trace.variants:
            variant.symbols += _setup_digests(entry)
        return trace


def _setup_digests(entry: Entry) -> tuple[str, ...]:
    """A set-up module may patch the compiler, so its content keys the build cache."""
    files = (getattr(import_module(setting.value), "__file__", None) for setting in entry.setup)
    return tuple(digest_of(Path(file).read_bytes() if file else b"") for file in files)
