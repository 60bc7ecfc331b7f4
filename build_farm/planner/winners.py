"""Gives the winners of a `call` entry to the kernels that it launches."""

from collections.abc import Sequence

from msgspec.structs import replace

from build_farm.model.errors import Problem, did_you_mean
from build_farm.model.manifest import CallEntry, Pin
from build_farm.model.values import Config, agrees, element_of, value_key
from build_farm.model.variants import Kernel, Winner
from build_farm.toolchains.base import Binding


def with_winners(bindings: Sequence[Binding], entry: CallEntry, target: str) -> Sequence[Binding]:
    if not entry.winners or any(binding.problems for binding in bindings):
        return bindings
    pins, used, result = [pin for pin in entry.winners if pin.target in ("", target)], set(), []
    for binding in bindings:
        winners, is_built = [], dict[str, bool]()
        for at, pin in enumerate(pins):
            if (kernel := binding.kernel) and binding.tuner and _names(pin, kernel):
                winner = _winner(pin, kernel)
                if (key := value_key(winner.config)) not in is_built:
                    built = (bound.specialization.settings(kernel) for bound in binding.variants)
                    is_built[key] = any(agrees(winner.config, settings) for settings in built)
                if is_built[key] and winner.when.keys() <= {parameter.name for parameter in kernel.parameters}:
                    winners.append(winner)
                    used.add(at)
        result.append(replace(binding, winners=tuple(winners)))
    tuned = [binding.kernel for binding in bindings if binding.kernel and binding.tuner]
    # A recording is of a whole program, so most of its winners may well be for other entries.
    problems = [_unused(pin, tuned, target) for at, pin in enumerate(pins) if at not in used and not pin.target]
    return [*result, Binding(problems=tuple(problems))] if problems else result


def _names(pin: Pin, kernel: Kernel) -> bool:
    """A recording names a kernel by a module's variable, or by the file of its copy."""
    module, _, name = pin.kernel.rpartition(":")
    if pin.kernel and name.rpartition(".")[2] != kernel.name:
        return False
    # A library has kernels of one name in several modules. A program may have imported one from deeper in its package.
    shorter, longer = sorted((f".{module}", f".{kernel.module}"), key=len)
    return not module or module.endswith(".py") or longer.endswith(shorter)


def _winner(pin: Pin, kernel: Kernel) -> Winner:
    constexprs = {parameter.name for parameter in kernel.parameters if parameter.constexpr}
    when: Config = {}
    for name, setting in pin.when.settings.items():
        value = setting.value
        text = value.get("dtype", "") if isinstance(value, dict) else str(value).lstrip("*").partition(":")[0]
        when[name] = value if name in constexprs else element_of(text) or value
    config = {name: item.value for name, item in pin.config.settings.items() if name not in kernel.foreign_options}
    return Winner(when, config)


def _unused(pin: Pin, tuned: Sequence[Kernel], target: str) -> Problem:
    if not (named := [kernel for kernel in tuned if _names(pin, kernel)]):
        cause = f"the entry launches no autotuned kernel{f' `{pin.kernel}`' if pin.kernel else ''} on {target}"
        remedy = did_you_mean(pin.kernel, [kernel.name for kernel in tuned], "remove this winner")
        return Problem.of("unused", pin.config.at, cause, remedy, name=pin.kernel)
    known = {parameter.name for kernel in named for parameter in kernel.parameters}
    for name in sorted(pin.when.settings.keys() - known):
        cause = f"unknown key `{name}` in `when`: it is not a parameter of the kernel"
        return Problem.of("unknown-key", pin.when.settings[name].at, cause, did_you_mean(name, known), name=name)
    cause = f"this winner is not one of the configs that the entry launches on {target}"
    return Problem(pin.config.at, cause, "pin a config that is built", "invalid-value")
