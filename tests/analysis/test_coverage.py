"""Lost coverage, against plain sets of points."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from build_farm.analysis.coverage import Space, parts_of
from build_farm.model.shapes import Box, Values, points, shown_shapes, size

numbers = st.integers(0, 40)
parts = st.builds(
    lambda start, count, step: range(start, start + count * step, step), numbers, st.integers(1, 12), st.integers(1, 6)
)
axis = st.lists(parts, min_size=1, max_size=3).map(Values.of)
dtypes = st.lists(st.sampled_from(["bf16", "fp8"]), min_size=1, max_size=2).map(lambda names: Values.of((), names))
products = st.lists(
    st.fixed_dictionaries({"M": axis, "N": st.tuples(parts).map(Values.of), "T": dtypes}), min_size=1, max_size=2
)


def traced(rows):
    """The points of a `shapes` key, and the shapes of three variants among which host code deals them out."""
    every, boxes = set(), {}
    for _, row, point in points(rows, 0, sum(map(size, rows))):
        every.add((point["M"], point["N"], point["T"]))
        boxes.setdefault((row, point["M"] % 4 == 0, point["M"] > 20 or point["N"] == 3), Box()).add(point)
    return every, [shown_shapes([box.shape(rows[row])])[0] for (row, *_), box in boxes.items()]


def expanded(shapes):
    def values(text):
        return [value for part in parts_of(text) for value in (part if isinstance(part, range) else [part])]

    return {point for shape in shapes for point in itertools.product(*(values(shape[name]) for name in "MNT"))}


@settings(max_examples=80)
@given(products, products)
def test_the_shapes_that_a_trace_loses_are_exact(old_rows, new_rows):
    (old_points, old), (new_points, new) = traced(old_rows), traced(new_rows)
    assert expanded(old) == old_points
    space = Space([*old, *new, {"M": 1000}])
    lost = space.shown(space.uncovered(space.set_of(old), space.set_of(new), tables=False))
    assert expanded(lost) == old_points - new_points


def lost_from_tables(old, new):
    space = Space([*old, *new])
    return space.shown(space.uncovered(space.set_of(old), space.set_of(new), tables=True))


def test_a_default_table_covers_a_shape_only_if_that_has_no_table_of_its_own():
    default, own = {"M": "1.."}, {"M": "1..", "N": 256}
    assert lost_from_tables([default, own], [default]) == ()
    assert lost_from_tables([default, own], [default, own | {"M": "1..64"}]) == ({"M": "65..", "N": 256},)
    assert lost_from_tables([default, own], [own]) == (default,)
