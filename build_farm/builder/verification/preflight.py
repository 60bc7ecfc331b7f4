"""A whole preflight. What a process cannot check by importing, workers check by calling the host function again."""

from collections.abc import Sequence

from build_farm.model.errors import UsageError
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog
from build_farm.serving.preflight import check_machine, kernel_findings
from build_farm.store.store import Location


def run_preflight(
    ref: str, store: Location, python_path: Sequence[str], sources: bool, allow_host_code: bool
) -> list[Finding]:
    catalog = Catalog(ref, store)
    findings, checks = check_machine(catalog, python_path, sources, allow_host_code)
    if pending := [check for check in checks if check.replay]:
        try:
            from build_farm.builder.verification.replay import replayed

            pending = replayed(pending, catalog.root.targets, python_path)
        except (ModuleNotFoundError, UsageError, OSError) as error:  # A light install, or no folder to write in.
            why = str(error).partition("\n")[0]
            pending = [check.unchecked(f"no worker can run here to replay it: {why}") for check in pending]
    return findings + kernel_findings([*(check for check in checks if not check.replay), *pending])
