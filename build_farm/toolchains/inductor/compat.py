"""All that we read or set inside Inductor's objects, and so all that differs between torch 2.11 and 2.13."""

import importlib
from typing import Any

import torch

from build_farm._patch import private, release_of

VERSION = release_of(torch.__version__)


def inductor(path: str) -> Any:
    """Return a module of Inductor, or a member of one."""
    return private(importlib.import_module("torch._inductor"), path)


def use_torchs_tools() -> None:
    """Switch to torch's ptxas and libdevice. torch does so only in a process that happens to compile a kernel."""
    inductor("runtime.compile_tasks._set_triton_ptxas_path")()
    if VERSION >= (2, 13):
        inductor("runtime.compile_tasks._set_triton_libdevice_path")()


def is_generating_code() -> bool:
    return not isinstance(inductor("virtualized.V").graph, inductor("virtualized.NullHandler"))


def as_written(tuner: Any) -> Any:
    """Return a tuner as this process reads it from its source. One that a compile worker sent has lost its function."""
    if (reload := vars(tuner).get("_reload_kernel")) is None:
        return tuner
    fresh = reload()
    tuner.fn = fresh.fn
    return fresh


def pin(tuner: Any, config: dict[str, Any]) -> None:
    """Leave a tuner one config to compile, and nothing to time."""
    pinned = inductor("runtime.triton_heuristics.config_from_dict")(config)
    pinned.found_by_coordesc = True
    if VERSION >= (2, 13):
        pinned.found_by_combo_autotune = True
    tuner.configs, tuner.compile_results, tuner.launchers = [pinned], [], []
    tuner.inductor_meta["dynamic_scale_rblock"] = False


def would_time(tuner: Any) -> bool:
    """Whether the first launch of a compiled tuner times configs."""
    searches = tuner.heuristic_type.name not in ("TEMPLATE", "USER_AUTOTUNE", "FIXED")
    is_found = all(getattr(launcher.config, "found_by_coordesc", False) for launcher in tuner.launchers)
    descends = searches and not is_found and tuner.inductor_meta.get("coordinate_descent_tuning")
    return len(tuner.launchers) > 1 or bool(descends)


def config_dict(config: Any) -> dict[str, Any]:
    return dict(inductor("runtime.triton_heuristics.config_to_dict")(config))


def compile_arguments(tuner: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the source and the options with which a tuner calls `triton.compile` for a config."""
    meta = private(tuner, "_create_compile_meta")(config)
    make_source = inductor("runtime.triton_compat.ASTSource")
    source = make_source(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    return source, private(tuner, "_create_compile_options")(config, meta)


def static_launcher_path(kernel: Any, device: int, extension: str) -> str:
    """Return the file from which torch's own launcher loads a kernel. Unlike Triton, it does not shorten the name."""
    folder = inductor("runtime.runtime_utils.triton_cache_dir")(device)
    key = inductor("runtime.runtime_utils.triton_hash_to_path_key")(kernel.hash)
    return f"{folder}/{key}/{kernel.src.fn.__name__}.{extension}"


def force_setting(config: Any, name: str, value: Any) -> None:
    """Set one of Inductor's settings for every thread. From 2.13 on, an assignment holds only for one."""
    private(config, "_config")[name].env_value_force = value
