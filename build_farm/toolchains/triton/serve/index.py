"""A shard's variants by config, and which of them may serve a launch under the compiler and settings in force."""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import triton

from build_farm.model.encoding import fingerprint
from build_farm.model.matching import EXACT, OTHER_SETTINGS, match
from build_farm.model.release import Shard, Variant
from build_farm.model.values import value_key
from build_farm.model.variants import Specialization
from build_farm.runtime.catalog import Catalog
from build_farm.toolchains.common.compiler_check import CompilerCheck
from build_farm.toolchains.triton import SPEC
from build_farm.toolchains.triton.settings import Settings, same_numerics

_NO_ENV = fingerprint(())


class Match(NamedTuple):
    rank: int
    catalog: Catalog
    shard: Shard
    variant: Variant


def compiler_check() -> CompilerCheck:
    return CompilerCheck(SPEC, triton.__version__)


def _config_key(specialization: Specialization, positions: tuple[int, ...]) -> str:
    return value_key(([specialization.arguments[at] for at in positions], specialization.options))


class Index:
    def __init__(self, catalog: Catalog, shard: Shard) -> None:
        self.catalog, self.shard = catalog, shard
        self.has_env = shard.environment != _NO_ENV
        constexprs = [at for at, parameter in enumerate(shard.kernel.parameters) if parameter.constexpr]
        # First by the positions of the constexprs that are compiled in, and then by their values and the options.
        self._by_config: dict[tuple[int, ...], dict[str, list[Variant]]] = {}
        for variant in shard.variants:
            fixed = tuple(at for at in constexprs if not isinstance(variant.specialization.arguments[at], str))
            by_values = self._by_config.setdefault(fixed, {})
            by_values.setdefault(_config_key(variant.specialization, fixed), []).append(variant)

    def matches(self, wanted: Specialization, exact: bool) -> Iterator[Match]:
        groups = (by_values.get(_config_key(wanted, fixed), ()) for fixed, by_values in self._by_config.items())
        for variant in itertools.chain(*groups):
            rank = match(variant.specialization.arguments, wanted.arguments, exact=exact)
            if isinstance(rank, int) and (cost := self.settings_cost(variant, wanted.knobs, exact)) is not None:
                yield Match(rank + cost, self.catalog, self.shard, variant)

    def settings_cost(self, variant: Variant, wanted: Settings, exact: bool = False) -> int | None:
        """What the variant's settings add to its rank; None if they rule it out."""
        built = variant.specialization.knobs
        if self.catalog.root.format == 1 and wanted:
            # Format 1 kept only a digest of the entry's `env`, so all that we can tell is whether these are it.
            variables = sorted((name, os.environ.get(name, value)) for name, value in wanted.items())
            built = dict(wanted) if fingerprint(variables) == self.shard.environment else {}
        if built == wanted:
            return EXACT
        return OTHER_SETTINGS if not exact and same_numerics(built, wanted) else None
