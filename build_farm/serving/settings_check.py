"""Preflight's comparison of this process's compiler settings with those of one kernel's variants."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from build_farm.model.encoding import is_digest
from build_farm.model.errors import listing
from build_farm.model.matching import EXACT, differing_settings
from build_farm.model.release import Shard, Variant
from build_farm.model.values import Config, agrees, value_key
from build_farm.serving.preflight import VariantFinding, Verdict, speed_note, worst

Settings = dict[str, str]


class SettingsCheck:
    def __init__(
        self,
        shards: Sequence[Shard],
        now: Settings,
        cost: Callable[[Shard, Variant], int | None],
        same_numerics: Callable[[Settings, Settings], bool],
        options: Mapping[str, Config] | None = None,
    ) -> None:
        """`cost` is what serving adds to a variant's rank under `now`, or None for a miss.

        `options` has, for each setting that only sets a compiler option, the option that it sets now.
        """
        self._now, self._cost, self._same_numerics, self._options = now, cost, same_numerics, options or {}
        # The launches that some variant serves under these settings.
        self._served = {
            self._launch(shard, variant)
            for shard in shards
            for variant in shard.variants
            if not self._conflicts(shard, variant)
        }

    def finding(self, shard: Shard, variant: Variant, of_code: Verdict) -> VariantFinding:
        """Join the verdict on a variant's code with that on its settings."""
        built = variant.specialization.knobs
        for_speed = [name for name in differing_settings(built, self._now) if self._is_for_speed(name)]
        env = {name: built.get(name) for name in for_speed if not is_digest(built.get(name, ""))}
        verdicts = (of_code, self._verdict(shard, variant))
        return replace(worst([VariantFinding.of(shard, variant, *verdict) for verdict in verdicts]), env=env)

    def _verdict(self, shard: Shard, variant: Variant) -> Verdict:
        built, conflicts = variant.specialization.knobs, self._conflicts(shard, variant)
        # A program may change a setting around a launch, which is likely if it has variants for this value too.
        ours = [name for name in conflicts if name not in built or (name in self._now and not self._served)]
        if ours and self._launch(shard, variant) not in self._served:
            return "mismatch", f"its launches would miss: it was not built with this process's {listing(ours)}"
        if lacked := [name for name in conflicts if name in built]:
            values = listing(f"{name}={built[name]}" for name in lacked)
            return "unchecked", f"it was built with {values}, which the program must set before the launch"
        is_slower = not conflicts and self._cost(shard, variant) != EXACT
        return "ok", speed_note(differing_settings(built, self._now)) if is_slower else ""

    def _conflicts(self, shard: Shard, variant: Variant) -> list[str]:
        """The settings that keep this variant from serving a launch now."""
        built = variant.specialization
        options = shard.kernel.options | built.options
        names = [name for name, option in self._options.items() if not agrees(option, options)]
        if self._cost(shard, variant) is None:
            names += [name for name in differing_settings(built.knobs, self._now) if not self._is_for_speed(name)]
        return names

    def _launch(self, shard: Shard, variant: Variant) -> str:
        built, set_now = variant.specialization, {name for option in self._options.values() for name in option}
        options = {name: value for name, value in built.options.items() if name not in set_now}
        return value_key((shard.kernel.source, built.arguments, options))

    def _is_for_speed(self, name: str) -> bool:
        return self._same_numerics({}, {name: ""})
