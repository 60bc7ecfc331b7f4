"""The build cache's keys."""

from build_farm.model.encoding import digest_of, fingerprint, hex_of
from build_farm.model.variants import Specialization
from build_farm.planner.plan import KernelPlan

# A job's group and key in the build cache, and its scope.
JobKey = tuple[str, str, str]

# Raise this when the same inputs would yield another `Built`, so that no cache serves the old one.
RECIPE = 2


def group_key(plan: KernelPlan) -> str:
    return fingerprint(_context(plan), plan.kernel.source)


def lineage_key(plan: KernelPlan) -> str:
    """Like a group's key, but by the kernel's name: it stays the same across edits."""
    return fingerprint(_context(plan), str(plan.kernel))


def _context(plan: KernelPlan) -> object:
    compiler = plan.installation.toolchain, plan.installation.native
    return RECIPE, compiler, plan.binding.symbols, plan.site.target.name, plan.site.env


def job_key(specialization: Specialization) -> str:
    """Unique within a group, for which half a SHA-256 is ample."""
    return hex_of(digest_of(specialization.key.encode()))[:32]
