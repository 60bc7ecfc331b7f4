"""The kernels and host functions that `init` finds in a module, with guessed arguments."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.values import Config

# It suits `arange`, which wants a power of two, and `dot`, which wants at least 16.
FIRST_SIZE = 32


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

    def alternatives(self) -> Iterator["Guess"]:
        """Yield guesses that fix the usual mistakes: tiles too large or too small, and wrong element types."""
        for size, floats, integers in ((16, "*fp32", "*i64"), (128, "*bf16", "*i32"), (FIRST_SIZE, "*i8", "*i32")):
            types = {"*fp32:16": f"{floats}:16", "*i32:16": f"{integers}:16"}
            signature = {n: t if "scale" in n.lower() else types.get(t, t) for n, t in self.signature.items()}
            config = {name: size if value == FIRST_SIZE else value for name, value in self.config.items()}
            yield replace(self, signature=signature, config=config)


class HostFunction(Struct, frozen=True):
    """A function that launches a kernel, with a placeholder for each parameter that has no default."""

    name: str
    place: str
    arguments: Config


class Discovery(Struct, frozen=True):
    kernels: tuple[Guess, ...] = ()
    hosts: tuple[HostFunction, ...] = ()
    # The code, cause and remedy for each module that could not be imported.
    unimportable: dict[str, tuple[str, str, str]] = {}
