"""What a release knows of the host code that a library built during a capture."""

from msgspec import Struct

# The `folder` of captured files. Inside it, each variable has a folder of its own name.
CAPTURED = "captured"


class Recipe(Struct, frozen=True):
    """One run of a compiler or a build tool, with nothing in it that depends on the machine."""

    # What it makes, or else the folder in which it works: a path inside the captured folder.
    place: str
    flags: tuple[str, ...]
    # The base name and digest of each source, and of the headers that lie beside it or under `-I`.
    sources: tuple[tuple[str, str], ...]
    # What a build tool was asked to make.
    goals: tuple[str, ...] = ()

    @property
    def product(self) -> tuple[str, ...]:
        """What the run makes. A later run with the same product replaces an earlier one."""
        return (self.place, *self.goals)


class Capture(Struct, frozen=True, omit_defaults=True):
    variables: tuple[str, ...]
    # For a library that builds at every start: the runs whose results were kept.
    recipes: tuple[Recipe, ...] = ()
    # The version of each compiler and build tool that ran.
    tools: dict[str, str] = {}
    # The digest of each source and header that lies on the module path, by its path from there.
    sources: dict[str, str] = {}
    # For each resource, the kernel that uses the most of it, and its file.
    peaks: dict[str, str] = {}
    # Each error that the host function raised on the placeholder result of a native call.
    interruptions: tuple[str, ...] = ()
    # Why its inputs are not all known, so that it cannot be cached.
    gaps: tuple[str, ...] = ()
    # The names of the files that the library compiled outside the variables' folders.
    left_out: tuple[str, ...] = ()
