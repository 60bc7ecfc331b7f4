"""The installed distributions that a release's kernels and host functions come from."""

import glob
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from build_farm.planner.plan import KernelPlan
from build_farm.toolchains.common.packages import RECORDS, distributions_with, folder_of
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers.machine import module_path

# A distribution's name and version.
Version = tuple[str, str]


class Libraries:
    """Finds each module's distribution once. It notes the state of each file before reading it."""

    def __init__(self, state: Callable[[str], str]) -> None:
        self._state = state
        self._installed = module_path()
        self._find = cache(self._find_module)
        self._records = cache(self._record_states)
        self._read = cache(Path.read_bytes)

    def versions(self, plans: Iterable[KernelPlan]) -> set[Version]:
        """Return the distributions that installed the plans' modules, if any did."""
        return {version for module in self._modules(plans) for version in self._find(*module)[0]}

    def inputs(self, plans: Iterable[KernelPlan]) -> dict[str, str]:
        """Return the state of each file that determines the versions, or the compilers' distributions."""
        plans = list(plans)
        packages = {name for plan in plans for name in toolchain_named(plan.kernel.toolchain).packages}
        parts = [self._find(*module)[1] for module in self._modules(plans)]
        parts += [self._records(str(folder_of(package).parent)) for package in packages]
        return {item: state for part in parts for item, state in part.items()}

    def _modules(self, plans: Iterable[KernelPlan]) -> set[tuple[str, tuple[str, ...]]]:
        return {
            (module, (*plan.site.python_path, *self._installed, plan.site.folder))
            for plan in plans
            for module in (plan.kernel.module, plan.entry.module)
            if module and not module.endswith(".py")
        }

    def _find_module(self, module: str, search_path: tuple[str, ...]) -> tuple[list[Version], dict[str, str]]:
        stem, inputs = module.replace(".", "/"), {}
        for folder, file in (
            (folder, file) for folder in search_path for file in (f"{stem}/__init__.py", f"{stem}.py")
        ):
            path = os.path.join(folder, file)
            inputs[f"stat:{path}"] = self._state(f"stat:{path}")
            if os.path.isfile(path):
                inputs |= self._records(folder)
                return list(distributions_with(Path(folder), [file], self._read)), inputs
        return [], inputs

    def _record_states(self, folder: str) -> dict[str, str]:
        pattern = os.path.join(glob.escape(folder), RECORDS)
        states = {f"glob:{pattern}": self._state(f"glob:{pattern}")}
        return states | {f"read:{path}": self._state(f"read:{path}") for path in glob.glob(pattern)}
