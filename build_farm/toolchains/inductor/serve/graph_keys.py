"""The rest of a graph entry's key: the versions, the GPU and the settings. torch keeps only their hash."""

import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from build_farm._patch import private
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import listing
from build_farm.serving.session import SESSION
from build_farm.toolchains.inductor import compat

PREFIX = "keys/"
_INDUCTOR = "torch._inductor.config"
_MATMUL = ("fp32_precision", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
# Inductor's settings before the program could change them.
_AT_IMPORT: dict[str, str] = {}


class Key(Struct, frozen=True):
    values: dict[str, str]
    # The names whose values the program may have set, and which preflight therefore cannot know.
    set_by_program: tuple[str, ...] = ()

    @property
    def content(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")


def patch_config(config: Any) -> None:
    # An entry that held its kernels would bypass the release and its winners.
    compat.force_setting(config, "bundle_triton_into_fx_graph_cache", False)
    # An entry holds C++ only as source, and a server has no reason to have the $CXX of the machine that recorded.
    private(config, "_cache_config_ignore_prefix").append("cpp.cxx")
    if SESSION.policy.record:
        _AT_IMPORT.update(_settings_in(_INDUCTOR))


def current() -> Key:
    machine, settings = _machine(), _settings_in(_INDUCTOR)
    others = _settings_in("torch._functorch.config") | _torch_state()
    changed = [name for name, value in settings.items() if _AT_IMPORT.get(name) != value]
    return Key(machine | settings | others, tuple(sorted([*changed, *others])))


def difference(recorded: Sequence[Path], now: Key, *, is_program: bool) -> str:
    """Say how the nearest of the recorded keys differs from `now`. Empty if one is the same."""

    def differences(key: Key) -> list[str]:
        names = key.values.keys() & now.values.keys() - set(() if is_program else key.set_by_program)
        differing = [name for name in sorted(names) if key.values[name] != now.values[name]]
        # Another release of torch has other defaults, which would only hide the cause.
        causes = ["torch"] if "torch" in differing else differing
        return [f"{name} is {now.values[name]:.80}, and was recorded as {key.values[name]:.80}" for name in causes]

    keys = (msgspec.json.decode(path.read_bytes(), type=Key) for path in recorded)
    nearest: list[str] = min(map(differences, keys), key=len, default=[])
    return listing(nearest, 4, "; ") if nearest else ""


def _machine() -> dict[str, str]:
    system = compat.inductor("codecache.CacheBase").get_system()
    versions = dict(system.get("version", {}))
    triton = versions.pop("triton", None)
    return {
        "torch": f"{torch.__version__} ({compat.inductor('codecache.torch_key')().hex()[:8]})",
        "the GPU": str(system.get("device", {}).get("name")),
        # It covers Triton's native library, which differs between Python versions.
        "the hash of Triton's files": hex_of(fingerprint(triton))[:8],
        **{f"torch.version.{name}": str(version) for name, version in versions.items()},
    }


def _settings_in(module: str) -> dict[str, str]:
    settings = importlib.import_module(module).save_config_portable(ignore_private_configs=False)
    return {f"{module}.{name}": re.sub(r" at 0x\w+", "", repr(value)) for name, value in settings.items()}


def _torch_state() -> dict[str, str]:
    state = {f"torch.backends.cuda.matmul.{name}": getattr(torch.backends.cuda.matmul, name) for name in _MATMUL}
    state["torch.use_deterministic_algorithms"] = torch.are_deterministic_algorithms_enabled()
    state["torch.compiler.config.cache_key_tag"] = private(torch.compiler, "config.cache_key_tag")
    return {name: repr(value) for name, value in state.items()}
