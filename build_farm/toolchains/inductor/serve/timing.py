"""Refuses Inductor's timed choices other than a kernel's config, since replicas could disagree on them."""

from collections.abc import Callable
from typing import Any

from build_farm._patch import patch, private
from build_farm.toolchains.inductor.serve.policy import is_timing_refused, refuse, refuse_without_graph


def _guarded(function: Callable[..., Any], work: str) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_timing_refused():
            refuse_without_graph(work)
        return function(*args, **kwargs)

    return guarded


def patch_templates(select_algorithm: Any) -> None:
    """Refuse before any template is compiled: Inductor would take each miss for a bad choice, and go on without it."""
    selector = private(select_algorithm, "AlgorithmSelectorCache")
    work = "time several ways to compute a matrix product, a convolution or attention"
    patch(selector, "make_precompile_fn", _guarded(private(selector, "make_precompile_fn"), work))


def patch_padding(pad_mm: Any) -> None:
    work = "time a matrix product with and without padding (TORCHINDUCTOR_SHAPE_PADDING=0 turns that off)"
    get_timer: Any = patch(pad_mm, "get_do_bench", lambda: _guarded(get_timer(), work))


def patch_multi_kernel(multi_kernel: Any) -> None:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_timing_refused():
            refuse("torch.compile would time kernels at run time, since `triton.multi_kernel` is set.")
        return benchmark(*args, **kwargs)

    benchmark = patch(private(multi_kernel, "MultiKernelCall"), "benchmark_sub_kernels", guarded)
