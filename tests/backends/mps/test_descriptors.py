"""The arithmetic of the in-place product, which is plain C++ and so runs anywhere."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_tiled import _C

ENDLESS = 2**63 - 1


def packed(batch, rows, columns, *, offset=0, gap=0, transposed=False, buffer_bytes=ENDLESS):
    strides = (rows * columns + gap, *((1, rows) if transposed else (columns, 1)))
    return buffer_bytes, offset, (batch, rows, columns), strides


def describe(left, right, result, itemsize=4):
    views = (_C.mps.Matrices(*view) for view in (left, right, result))
    return _C.mps.describe_product(*views, itemsize)


def address_in(array, index, itemsize):
    """Where Apple's kernel finds an element, in Python's unbounded integers."""
    batch, row, column = (index[0], index[2], index[1]) if array.transposed else index
    shape = [1, *array.shape][-3:]
    assert all(i < n for i, n in zip((batch, row, column), shape, strict=True))
    return array.byte_offset + ((batch * shape[1] + row) * shape[2] + column) * itemsize


@given(st.data(), st.sampled_from([2, 4]))
def test_arrays_name_the_elements_of_the_views(data, itemsize):
    batch = data.draw(st.integers(1, 5))
    rows, inner, columns = (data.draw(st.sampled_from([1, 2, 7, 513, 14000])) for _ in range(3))
    offsets = st.sampled_from([0, 1, 2**30 - 1, 2**31 - 1, 2**32 - 1, 2**32 + 5, 2**40 + 1])

    def view(rows, columns, is_input):
        gap = data.draw(st.sampled_from([0, 0, 3, 2**33, *[-rows * columns] * is_input]))
        transposed = is_input and data.draw(st.booleans())
        offset = data.draw(offsets)
        return packed(batch, rows, columns, offset=offset, gap=gap, transposed=transposed)

    views = view(rows, inner, True), view(inner, columns, True), view(rows, columns, False)
    steps = describe(*views, itemsize)
    each = batch // len(steps)
    for name, (_, offset, sizes, strides) in zip(("left", "right", "result"), views, strict=True):
        assert all(getattr(step, name).shape[:-2] == [each] * (each > 1) for step in steps)
        for index in ([n - 1 for n in sizes], [data.draw(st.integers(0, n - 1)) for n in sizes]):
            array = getattr(steps[index[0] // each], name)
            wanted = (offset + sum(map(math.prod, zip(index, strides, strict=True)))) * itemsize
            assert address_in(array, (index[0] % each, *index[1:]), itemsize) == wanted


def test_the_last_tile_of_a_48_gib_result():
    first_row = 31 * 20064 + 19968
    result = packed(1, 96, 20064, offset=first_row * 20064, buffer_bytes=4 * 32 * 20064**2)
    keys = packed(1, 128, 20064, offset=31 * 20064 * 128, transposed=True)
    (step,) = describe(packed(1, 96, 128, offset=first_row * 128), keys, result)
    assert (step.result.byte_offset, step.result.shape) == (51_520_499_712, [96, 20064])
    assert (step.right.shape, step.right.transposed) == ([20064, 128], True)


@pytest.mark.parametrize(("itemsize", "most"), [(4, 2**30 - 1), (2, 2**31 - 1)])
def test_an_array_stays_under_apples_limits(itemsize, most):
    for rows, fits in ((most, True), (most + 1, False)):
        steps = describe(packed(1, rows, 1), packed(1, 1, 1), packed(1, rows, 1), itemsize)
        assert (steps is not None) == fits


def test_what_has_no_packed_form_is_declined():
    square = packed(2, 4, 4)
    assert describe(square, square, packed(2, 4, 4, transposed=True)) is None
    for strides in ((32, 8, 1), (32, 8, 2), (4, 0, 1)):
        assert describe((ENDLESS, 0, (2, 4, 4), strides), square, square) is None


@pytest.mark.parametrize(
    ("left", "error", "message"),
    [
        (packed(2, 4, 5), ValueError, "do not make a matrix product"),
        (packed(2, 4, 4, offset=2**32, buffer_bytes=4 * (2**32 + 31)), ValueError, "past the end"),
        (packed(2, 4, 4, offset=-1), ValueError, "negative"),
        (packed(2, 4, 4, offset=2**62), OverflowError, r"past 2\*\*63"),
    ],
)
def test_a_wrong_view_is_an_error(left, error, message):
    with pytest.raises(error, match=message):
        describe(left, packed(2, 4, 4), packed(2, 4, 4))
