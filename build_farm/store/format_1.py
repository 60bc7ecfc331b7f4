"""Reading shards of format 1. They are upgraded in memory; their bytes, digests and signatures stay as they are."""

import re
from typing import Any

from build_farm.model.shapes import ENDLESS

Document = dict[str, Any]

_LAUNCHES = {"triton": "typed", "prebuilt": "raw", "flydsl": "host"}
_RANGE = re.compile(r"(-?\d+)(?:(\.\.)(-?\d+)?(?: step ([1-9]\d*))?)?")


def upgrade_shard(shard: Document) -> Document:
    """Give a decoded shard the fields of the current format. Its `format` stays 1."""
    origins = [dropped["origin"] for dropped in shard.get("dropped", ())]
    for variant in shard["variants"]:
        variant["built"]["launch"]["is"] = _LAUNCHES[shard["kernel"]["toolchain"]]
        origins += variant["origins"]
    for origin in origins:
        origin["covers"] = [{name: _values(text) for name, text in shape.items()} for shape in origin.pop("shapes", ())]
    for contract in (op["contract"] for op in shard.get("ops", {}).values()):
        contract["covers"] = [{name: {"ranges": it} for name, it in shape.items()} for shape in contract.pop("shapes")]
    return shard


def _values(shown: object) -> Document:
    """Format 1 stored a shape variable's values as they are printed: `1..8, 17..4096 step 16, 8192..`."""
    ranges, others = [], []
    for text in str(shown).split(", "):
        if match := _RANGE.fullmatch(text):
            first, dots, last, step = match.groups()
            ranges.append((int(first), ENDLESS if dots and not last else int(last or first) + 1, int(step or 1)))
        else:
            others.append(text)
    return {"ranges": ranges, "others": others}
