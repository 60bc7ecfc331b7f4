"""What `init` finds in a module, and what it makes of that."""

from msgspec import Struct

from build_farm.model.values import Config


class Guess(Struct, frozen=True):
    """A kernel, with types and constexprs that its source suggests."""

    name: str
    # As a manifest names it.
    place: str
    signature: dict[str, str]
    # The constexprs that neither a default nor `@autotune` sets.
    config: Config
    # What the first config of its `@autotune` gives to its parameters.
    tuned: Config


class HostFunction(Struct, frozen=True):
    """A function that launches a kernel, with the parameters that have no default."""

    name: str
    place: str
    parameters: tuple[str, ...]


class Discovery(Struct, frozen=True):
    kernels: tuple[Guess, ...] = ()
    hosts: tuple[HostFunction, ...] = ()
    # The cause and the remedy for each module that could not be imported.
    unimportable: dict[str, tuple[str, str]] = {}


class Starter(Struct, frozen=True):
    """A manifest that `init` wrote."""

    file: str
    schema: str
    entries: tuple[str, ...]
    # Why each of the other kernels or modules is only a comment there.
    left_out: dict[str, str]
