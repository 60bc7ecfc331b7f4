"""The algebra of shapes and the summaries of traced points, against plain sets."""

import itertools
import random

import msgspec
import pytest

from build_farm.model.shapes import ENDLESS, Box, ShapeSet, Values, points, shown_shapes, size


def values(*parts):
    return Values.of(part if isinstance(part, range) else range(part, part + 1) for part in parts)


def random_values(rng, most=3):
    def part():
        start, step = rng.randint(-5, 70), rng.choice([1, 1, 2, 3, 4, 6, 16])
        return range(start, start + step * rng.choice([1, 1, 2, 3, 7, 25]), step)

    return values(*(part() for _ in range(rng.randint(1, most))))


def random_shape(rng):
    dtypes = Values(others=tuple(rng.sample(["bf16", "fp8"], rng.randint(1, 2))))
    return {"M": random_values(rng), "N": values(range(rng.randint(1, 3), 5, rng.randint(1, 2))), "T": dtypes}


def plain(values):
    return {*itertools.chain(*values.parts), *values.others}


def expanded(shapes):
    return {point for shape in shapes for point in itertools.product(*(plain(shape[name]) for name in "MNT"))}


def points_of(shape):
    return [point for _, _, point in points([shape], 0, size(shape))]


def box_of(points):
    box = Box()
    for point in points:
        box.add(point)
    return msgspec.json.decode(msgspec.json.encode(box), type=Box)


def test_union_intersection_and_difference_are_those_of_sets():
    rng = random.Random(0)
    for _ in range(1000):
        a, b = random_values(rng, 4), random_values(rng, 4)
        assert plain(Values.union([a, b])) == plain(a) | plain(b), (a, b)
        assert plain(a & b) == plain(a) & plain(b), (a, b)
        assert plain(a - b) == plain(a) - plain(b), (a, b)


def test_wide_ranges_are_exact_and_stay_short():
    eights, sixteens = (values(range(64, 4 * 10**12 + 1, step)) for step in (8, 16))
    assert (eights - sixteens).shown() == "72..3999999999992 step 16"
    assert not sixteens - eights
    assert Values.union([sixteens, eights]) == eights
    assert (sixteens & values(range(1, 10**12, 3))).shown() == "64..999999999952 step 48"
    assert (values(range(1, ENDLESS)) - values(range(1, 65), 100)).shown() == "65..99, 101.."


@pytest.mark.parametrize(
    ("numbers", "shown"),
    [
        ([16, 64, 1024], "16, 64, 1024"),
        ([1, *range(16, 4097, 16)], "1, 16..4096 step 16"),
        ([*range(1, 101), *range(500, 901), 4000], "1..100, 500..900, 4000"),
        ([n for n in range(9, 4097) if n % 16], "9..4095"),
        ([8 * n * n for n in range(1, 21)], "8..3200 step 8"),
    ],
)
def test_few_values_or_runs_print_exactly_and_many_as_their_hull(numbers, shown):
    box = box_of({"M": number} for number in numbers)
    assert shown_shapes(box.shapes({"M": values(range(1, 4097))})) == ({"M": shown},)


def test_a_summary_holds_its_points_stays_within_the_shape_and_does_not_depend_on_the_split():
    rng = random.Random(0)
    for _ in range(150):
        shape, share = random_shape(rng), rng.choice([0.03, 0.1, 0.5, 1])
        chosen = [point for point in points_of(shape) if rng.random() < share]
        summary, wanted = box_of(chosen).shapes(shape), {tuple(point.values()) for point in chosen}
        assert wanted <= expanded(summary) <= expanded([shape])
        if len(chosen) <= 16:
            assert expanded(summary) == wanted
        elif len(sizes := {point["M"] for point in chosen}) <= 16:
            assert plain(summary[0]["M"]) == sizes
        rng.shuffle(chosen)
        merged, workers = Box(), rng.randint(2, 9)
        for worker in range(workers):
            merged.merge(box_of(chosen[worker::workers]))
        assert merged.shapes(shape) == summary


def traced(shapes):
    """Summarize the points of `shapes` as a trace does, with host code that launches one of four variants."""
    summaries = []
    for shape in shapes:
        variants = {}
        for point in points_of(shape):
            variants.setdefault((point["M"] % 4 == 0, point["M"] > 20 or point["N"] == 3), Box()).add(point)
        summaries += [summary for box in variants.values() for summary in box.shapes(shape)]
    return ShapeSet.of(summaries, "M")


def test_the_shapes_that_a_trace_loses_are_exact():
    rng = random.Random(0)
    for _ in range(60):
        old, new = ([random_shape(rng) for _ in range(rng.randint(1, 2))] for _ in range(2))
        assert expanded(traced(old).shapes()) == expanded(old)
        assert expanded(traced(old).uncovered(traced(new)).shapes()) == expanded(old) - expanded(new)


def test_a_default_table_covers_a_shape_only_if_that_has_no_table_of_its_own():
    def lost(old, new):
        return ShapeSet.of(old, "M").uncovered(ShapeSet.of(new, "M"), tables=True).shown()

    default = {"M": values(range(1, ENDLESS))}
    tuned = default | {"N": values(256)}
    assert lost([default, tuned], [default]) == ()
    assert lost([default, tuned], [default, tuned | {"M": values(range(1, 65))}]) == ({"M": "65..", "N": 256},)
    assert lost([default, tuned], [tuned]) == ({"M": "1.."},)
