"""NCCL on the virtual GPU. The ranks meet over Gloo, and what a collective writes to a GPU tensor is not known."""

import inspect
from typing import Any

import torch

from build_farm._patch import patch, private


def install() -> None:
    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        private(torch, "distributed._tools.fake_collectives")  # It gives the collectives meta implementations.
        backend = call.arguments["backend"]
        if "nccl" not in backend and backend != "undefined":
            return original(*args, **kwargs)
        call.arguments.update(backend=c10d.Backend("gloo"), backend_options=None, device_id=None)
        group, store = original(*call.args, **call.kwargs)
        if group in (backends := private(c10d, "_world.pg_map")):
            backends[group] = backend, store
        return group, store

    if torch.distributed.is_available():
        c10d = private(torch, "distributed.distributed_c10d")
        original = patch(c10d, "_new_process_group_helper", new_group)
        patch(torch.distributed, "is_nccl_available", lambda: True)
