"""Launch plans: the fast path that serving, the loader and ops share.

The general path matches a call to a variant and launches it. When a class of calls recurs, the general path writes down
its decision as a `Plan`. The executor then serves such calls alone, and hands any other call back.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Plan


@cache
def executor_module() -> Any:
    """The executor in C if the install could compile it, or else the one in Python."""
    if os.environ.get("BUILD_FARM_EXECUTOR") != "python":
        try:
            return importlib.import_module(f"{__name__}.c_executor")
        except ImportError:
            pass
    return importlib.import_module(f"{__name__}.python_executor")


def is_due(launches: Iterator[int]) -> bool:
    """Count a launch by the general path, and say whether to make a plan for its class of calls.

    It is due at the 2nd, 4th, 8th and so on, and then at each 256th. So a class that can have no plan, or whose plan
    keeps being dropped, costs few attempts.
    """
    number = next(launches)
    return number > 1 and not number & min(number - 1, 255)


class Plans:
    def __init__(self, fallback: Callable[..., Any] | None = None) -> None:
        self._module = executor_module()
        # Takes a grid and a call's arguments. With no plan for them it calls `fallback`, or else returns None.
        self.executor = self._module.Executor(fallback)

    def add(self, plan: "Plan | None") -> None:
        """Add a plan, in place of one for the same calls or of the oldest."""
        if plan:
            others = [pair for pair in self.executor.plans if pair[0].calls != plan.calls]
            self.executor.plans = ((plan, self._module.prepare(plan)), *others[: self._module.MOST_PLANS - 1])
