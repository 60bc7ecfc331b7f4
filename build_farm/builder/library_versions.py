"""The installed distributions that a release's kernels and host functions come from."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from build_farm.planner.plan import KernelPlan
from build_farm.toolchains.common.packages import distributions_with
from build_farm.workers.processes import module_path


def library_versions(plans: Sequence[KernelPlan]) -> dict[str, dict[str, str]]:
    """For each release, the version of each distribution. A module that none has installed adds nothing."""
    releases = {plan.manifest.name for plan in plans}
    return {name: _versions(plan for plan in plans if plan.manifest.name == name) for name in releases}


def _versions(plans: Iterable[KernelPlan]) -> dict[str, str]:
    installed = module_path()
    modules = {
        (module, (*plan.site.python_path, *installed, plan.site.folder))
        for plan in plans
        for module in (plan.kernel.module, plan.entry.module)
        if module and not module.endswith(".py")
    }
    files: dict[str, set[str]] = {}
    for module, search_path in modules:
        stem = module.replace(".", "/")
        places = ((folder, file) for folder in search_path for file in (f"{stem}/__init__.py", f"{stem}.py"))
        if place := next((place for place in places if os.path.isfile(os.path.join(*place))), None):
            files.setdefault(place[0], set()).add(place[1])
    return dict(sorted(pair for folder, names in files.items() for pair in distributions_with(Path(folder), names)))
