"""The architectures of GPU products, and hints for a name that is not a target."""

import re
from collections.abc import Collection

from build_farm.model.errors import closest, listing
from build_farm.model.targets import Backend, target_name

# The part of a product's name that gives its architecture, in upper case and with spaces between its words.
_MODELS = {
    "gfx90a": r"MI210|MI250X?",
    "gfx942": r"MI300[AX]?|MI308X|MI325X?",
    "gfx950": r"MI35[05][XP]?",
    "gfx1100": r"RX 7900|W7[89]00",
    "gfx1101": r"RX 7[78]00 XT|W7700|V710",
    "gfx1151": r"80[56]0S",
    "gfx1200": r"RX 9060",
    "gfx1201": r"RX 9070|R9700",
    "gfx1250": r"MI45[05]X?",
    "sm_80": r"A30|A[18]00",
    "sm_86": r"A10G?|A40|RTX A[2456]000|RTX 30[5-9]0",
    "sm_89": r"L4|L20|L40S?|RTX 40[5-9]0|RTX \d{4} ADA",
    "sm_90": r"H20|H[128]00|GH200|L20Y",
    "sm_100": r"G?B200",
    "sm_103": r"G?B300",
    "sm_120": r"RTX 50[5-9]0|RTX PRO \d{4}( \d+GB)? BLACKWELL",
    "sm_121": r"GB10",
}


def architecture_of(product: str) -> str | None:
    """Return the architecture of a product such as `NVIDIA_H100_80GB_HBM3`, or None if it is unknown."""
    words = re.sub(r"[\W_]+", " ", product.upper())
    return next((name for name, models in _MODELS.items() if re.search(rf"\b({models})\b", words)), None)


def backends_of(product: str) -> set[Backend]:
    """Return the back ends that a product may belong to, by its vendor."""
    if re.match(r"AMD|Radeon", product):
        return {"hip"}
    return {"cuda"} if product.startswith("NVIDIA") else set() if product.startswith("Intel") else {"hip", "cuda"}


def target_hint(text: str, known: Collection[str]) -> str:
    """Suggest the one of `known` that `text` misspells, or else list them.

    Code for one architecture does not run on the next, so a name with another number is never suggested.
    """
    name = target_name(text)
    meant = architecture_of(name) or closest(name, [other for other in known if _number(other) == _number(name)])
    return f"did you mean `{meant}`?" if meant in known else f"use one of: {listing(known, 30)}."


def _number(name: str) -> str:
    number = re.sub(r"^\D+|[\W_]", "", name)
    # No two gfx9 architectures differ only in the order of their last digits, so `gfx924` is a typing error.
    return "9" + "".join(sorted(number[1:])) if re.fullmatch(r"9\w\w", number) else number
