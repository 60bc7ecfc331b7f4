"""The build cache's keys."""

from build_farm.model.encoding import digest_of, fingerprint, hex_of
from build_farm.model.variants import Specialization
from build_farm.planner.plan import KernelPlan
from build_farm.toolchains.base import Installation

# Raise this when the same inputs would yield another `Built`, so that no cache serves the old one.
RECIPE = 2


def group_key(kernel_plan: KernelPlan, installation: Installation) -> str:
    site = kernel_plan.site
    return fingerprint(
        RECIPE, installation, kernel_plan.kernel.source, kernel_plan.binding.symbols, site.target.name, site.env
    )


def lineage_key(kernel_plan: KernelPlan, installation: Installation) -> str:
    """A group's key, less the kernel's source: it stays the same across edits."""
    site = kernel_plan.site
    return fingerprint(
        RECIPE, installation, str(kernel_plan.kernel), kernel_plan.binding.symbols, site.target.name, site.env
    )


def job_key(specialization: Specialization) -> str:
    """Unique within a group, for which half a SHA-256 is ample."""
    return hex_of(digest_of(specialization.key.encode()))[:32]
