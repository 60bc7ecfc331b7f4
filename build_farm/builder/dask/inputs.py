"""The coordinator's files on which a job depends that ran on a worker, so that the next build need not run it."""

from collections.abc import Mapping

from build_farm.builder.dask.libraries import installed_folders, libraries_of
from build_farm.builder.dask.mirror import Mirror, split

# In place of a state: the input is the worker's own, and only the coordinator's dry run can stand for it.
_OWN = ""


def reported(inputs: Mapping[str, str], mirror: Mirror) -> dict[str, str]:
    """On a worker: name a job's inputs as the coordinator would. An installed library goes by its name alone."""
    sent = {mirror.original(item): state for item, state in inputs.items() if mirror.holds(item)}
    # A module is looked for in the worker's own folders too, and any that is found there is also read.
    own = {item: split(item)[1] for item in inputs if not mirror.holds(item) and not item.startswith("find:")}
    installed = installed_folders()
    others = [item for item, path in own.items() if not f"{path}/".startswith(installed)]
    return sent | dict.fromkeys([*others, *libraries_of(own.values())], _OWN)


class JobInputs:
    """On the coordinator: completes what workers report with the states that its own dry runs saw, by scope."""

    def __init__(self, dry_runs: Mapping[str, dict[str, str] | None]) -> None:
        self._dry_runs = dry_runs
        self._libraries: dict[str, set[str]] = {}

    def local(self, scope: str, inputs: dict[str, str] | None) -> dict[str, str] | None:
        """Return a `JobResult`'s inputs on this machine. None if the job used a file that was not watched here."""
        states = self._dry_runs[scope]
        if states is None or inputs is None:
            return None
        local = {item: state for item, state in inputs.items() if item not in states}
        if is_first := scope not in self._libraries:
            self._libraries[scope] = libraries_of(split(item)[1] for item in states)
        local = {item: state for item, state in local.items() if item not in self._libraries[scope]}
        if _OWN in local.values():
            return None
        return states | local if is_first else local
