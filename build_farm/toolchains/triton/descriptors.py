"""The part of an AMD TDM descriptor that the build knows. `runtime.descriptors` adds the tensor's."""

from collections.abc import Sequence

# The bit at which the tile's extent stands for each dimension, innermost first.
_TILE_BITS = (240, 256, 272, 496, 592)
_TYPE_BIT, _ELEMENT_BIT, _PADDED_BIT, _INTERVAL_BIT, _AMOUNT_BIT = 127, 144, 148, 150, 153


def tdm_template(
    block: Sequence[int], element_bits: int, waves: int, padding: Sequence[int], *, enabled: bool
) -> bytes:
    # Each wave moves its own tile of the block: outer dimensions are shared out first.
    tile = []
    for extent in block:
        share = min(waves, 1 << extent.bit_length() - 1)
        waves //= share
        tile.append(-(-extent // share))

    word = int(enabled) | 1 << _TYPE_BIT | ((element_bits // 8).bit_length() - 1) << _ELEMENT_BIT
    for extent, bit in zip(reversed(tile), _TILE_BITS, strict=False):
        word |= extent << bit
    interval, amount = (elements * element_bits // 32 for elements in padding)
    if interval and amount:
        word |= 1 << _PADDED_BIT | (interval.bit_length() - 2) << _INTERVAL_BIT | (amount - 1) << _AMOUNT_BIT
    return word.to_bytes(48 if len(block) <= 2 else 80, "little")
