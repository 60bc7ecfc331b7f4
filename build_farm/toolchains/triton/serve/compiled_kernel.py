"""A variant from a release, as the CompiledKernel that Triton's callers expect."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import triton
from triton import knobs
from triton.compiler.compiler import CompiledKernel, LazyDict

from build_farm._patch import private
from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Path
from build_farm.model.encoding import hex_of
from build_farm.model.release import Shard, Variant
from build_farm.model.targets import Target
from build_farm.runtime.catalog import Catalog, launch_of
from build_farm.runtime.facts import address_of
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.kernels import gpu_target

_RUNTIME = knobs.runtime
_ALLOCATOR = private(triton.runtime, "_allocation._allocator")


class ServedKernel(CompiledKernel):  # type: ignore[misc]
    def __init__(
        self,
        jit: Any,
        catalog: Catalog,
        shard: Shard,
        variant: Variant,
        device: int | None,
        constants: Mapping[Path, Any],
    ) -> None:
        """With no `device`, it is loaded on the one that is current at its first use, as Triton's own is."""
        self._jit = jit
        self._constants = constants
        self._catalog = catalog
        self._shard = shard
        self._variant = variant
        built = variant.built
        self._launch = launch_of(variant, TypedLaunch)
        self._wave_size = next(target.wave_size for target in catalog.root.targets if target.name == shard.target)
        self.metadata_group: dict[str, str] = {}  # The files of Triton's cache, of which there are none.
        self.name = built.launch.symbol
        self.hash = hex_of(built.digest)
        self.module: int | None = None
        self.function: int | None = None
        self.n_regs = built.resources.registers
        self.n_spills = built.resources.scratch_bytes // 4  # That is how Triton counts them.
        self.n_max_threads = built.launch.threads
        waves = built.launch.threads // self._wave_size
        self.packed_metadata = (waves, self._launch.cluster, built.launch.dynamic_lds_bytes)
        if device is not None:
            self._load(device)

    def __del__(self) -> None:
        """Do nothing: the release keeps its code loaded."""

    def _init_handles(self) -> None:
        if self.function is None:
            self._load(self._catalog.context.device())

    def _load(self, device: int) -> None:
        driver = self._catalog.context.driver

        def address(value: Any) -> int:
            return value.data_ptr() if getattr(value, "is_cuda", False) else address_of(value, driver)

        is_new = not self._catalog.has_loaded(self._variant.built, device)
        if is_new:
            self._call_hook(_RUNTIME.kernel_load_start_hook)
        self._device = device
        self.launcher = self._catalog.launcher(self._variant, self._shard.target, device)
        self._gather = self.launcher.gatherer(range(len(self._jit.params)), address)
        self.function = self.launcher.function
        self.module = driver.module_of(self.function)
        if is_new:
            self._call_hook(_RUNTIME.kernel_load_end_hook)

    def _call_hook(self, hook: Any) -> None:
        if hook is not None:
            hook(self.module, self.function, self.name, self.metadata_group, self.hash)

    def result(self, ignore_errors: bool = False) -> Self:
        """Under `AsyncCompileMode`, a warm-up returns a future."""
        return self

    @cached_property
    def src(self) -> Any:
        specialization, target = self._variant.specialization, Target(self._shard.target, self._wave_size, lds_bytes=0)
        source = Source(self._jit, self._shard.kernel, specialization, self._constants, {})
        return source.serving(specialization).for_triton(target)[0]

    @cached_property
    def metadata(self) -> Any:
        shard, launch = self._shard, self._launch
        fields = shard.kernel.options | self._variant.specialization.options
        fields |= dict(zip(("num_warps", "num_ctas", "shared"), self.packed_metadata, strict=True))
        target = gpu_target(shard.target, self._wave_size)
        fields |= {"name": self.name, "hash": self.hash, "target": target, "warp_size": self._wave_size}
        fields |= {"backend_name": target.backend, "arch": shard.target.replace("_", "")}
        fields |= {"global_scratch_size": launch.workspace_bytes}
        fields |= {"profile_scratch_size": 0, "profile_scratch_align": 1, "instrumentation_mode": ""}
        fields |= {"global_scratch_align": launch.workspace_alignment, "triton_version": triton.__version__}
        make: Any = namedtuple
        return make("KernelMetadata", fields)(**fields)

    @cached_property
    def kernel(self) -> bytes:
        return self._catalog.code(self._variant.built, self._shard.target)

    @cached_property
    def asm(self) -> dict[str, bytes]:
        """Only the binary, since a release stores no IR."""
        return {"hsaco" if self._shard.target.startswith("gfx") else "cubin": self.kernel}

    def launch(self, grid: Sequence[int], stream: int, arguments: Sequence[Any]) -> None:
        if type(grid) is tuple and len(grid) > 3:  # The JIT ignores the rest.
            grid = grid[:3]
        enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
        # A hook is None, a function, or a chain that is most often empty.
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or self.launcher.launch.workspace_bytes:
            self._launch_with_hooks(
                grid, stream, self.launch_metadata(grid, stream, *arguments), enter, leave, arguments
            )
        else:
            self.launcher(grid, stream, self._gather(arguments))

    def _launch_with_hooks(
        self, grid: Sequence[int], stream: int, metadata: Any, enter: Any, leave: Any, arguments: Sequence[Any]
    ) -> None:
        workspace = None
        if size := self.launcher.workspace_bytes(grid):
            workspace = _ALLOCATOR.get()(size, self.launcher.launch.workspace_alignment, stream)
        values = self._gather(arguments)
        if enter:
            enter(metadata)
        self.launcher(grid, stream, values, address_of(workspace, self._catalog.context.driver))
        if leave:
            leave(metadata)

    def launch_metadata(self, grid: Sequence[int], stream: int, *arguments: Any) -> Any:
        jit, lazy = self._jit, LazyDict({"name": self.name, "function": self.function, "stream": stream})
        if jit.launch_metadata:
            lazy.add(jit.launch_metadata, (grid, self.metadata, dict(zip(jit.arg_names, arguments, strict=False))))
        return lazy

    def run(self, x: int, y: int, z: int, stream: int, function: int, packed: Any, *rest: Any) -> None:
        """Launch through Triton's launcher interface, which some libraries call directly."""
        metadata, enter, leave, *arguments = rest
        self._init_handles()
        self._launch_with_hooks((x, y, z), stream, metadata, enter, leave, arguments)

    def __getitem__(self, grid: Sequence[int]) -> Any:
        self._init_handles()
        return partial(self._call, grid)

    def _call(self, grid: Sequence[int], *arguments: Any, stream: int | None = None) -> None:
        active = triton.runtime.driver.active
        self.launch(grid, active.get_current_stream(self._device) if stream is None else stream, arguments)
