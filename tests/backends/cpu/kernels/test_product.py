import pytest
import torch
from native_nodes import each_library, run_node, strided

pytestmark = each_library

LAYOUTS = {
    "rows": lambda *shape: torch.randn(shape),
    "columns": lambda *shape: torch.randn(*shape[:-2], shape[-1], shape[-2]).mT,
    "scattered": lambda *shape: torch.randn(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2],
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def product(library, a, b, addend=None, rows=None, depths=None, shape=None, threads=2):
    inputs = [*strided(a), *strided(b), *strided(addend), rows, depths, shape]
    return run_node(library, "Product", inputs, threads=threads)[0]


def assert_matches(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_odd_sizes_in_every_layout(library, left, right):
    sizes = [(0, 3, 2), (3, 0, 2), (3, 2, 0), (1, 1, 1), (1, 67, 131), (67, 1, 17), (16, 64, 16), (101, 277, 397)]
    for height, width, depth in sizes:
        a, b = LAYOUTS[left](height, depth), LAYOUTS[right](depth, width)
        assert_matches(product(library, a, b), a.double() @ b.double())


def test_every_size_of_tile(library):
    for height in range(1, 7):
        for width in (3, 7, 11, 15, 31, 47, 63):
            a, b, bias = torch.randn(height, 5), torch.randn(5, width), torch.randn(width)
            assert_matches(product(library, a, b, bias), a.double() @ b.double() + bias)


@pytest.mark.parametrize("shape", [(), (19,), (7, 1), (7, 19), (3, 1, 19), (2, 1, 7, 19)])
@pytest.mark.parametrize("depth", [0, 401])
def test_a_stack_with_a_broadcast_addend(library, shape, depth):
    a, b, addend = torch.randn(3, 2, 7, depth).transpose(0, 1), torch.randn(depth, 19), torch.randn(shape)
    assert_matches(product(library, a, b.expand(2, 3, -1, -1), addend), a.double() @ b.double() + addend)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_rows_and_depths_marked_as_zero_are_not_read(library, layout, share):
    nonzero = torch.rand(1031) < share
    dense, other, weight, addend = (LAYOUTS[layout](*shape) for shape in [(1031, 43), (1031, 29), (43, 29), (1031, 29)])
    clean = dense.double() * nonzero[:, None]
    dense[~nonzero] = torch.nan
    assert_matches(product(library, dense, weight, rows=nonzero), clean @ weight.double())
    assert_matches(product(library, dense, weight, addend, rows=nonzero), clean @ weight.double() + addend)
    assert_matches(product(library, dense.T, other, depths=nonzero), clean.T @ other.double())


def test_threads_do_not_change_a_bit(library):
    a, b = torch.randn(3, 97, 503), torch.randn(3, 503, 131)
    alone = product(library, a, b, threads=1)
    assert all(torch.equal(product(library, a, b, threads=threads), alone) for threads in (2, 3, 7, 64))


@pytest.mark.parametrize("left", LAYOUTS)
def test_threads_that_join_each_others_parts_do_not_change_a_bit(library, left):
    a, b = LAYOUTS[left](301, 1201), torch.randn(1201, 67)
    alone = product(library, a, b, threads=1)
    assert all(torch.equal(product(library, a, b, threads=threads), alone) for threads in (2, 5, 16))


def test_a_long_sum_stays_accurate(library):
    a, b = torch.rand(2, 300_007), torch.rand(300_007, 3)
    torch.testing.assert_close(product(library, a, b).double(), a.double() @ b.double(), rtol=2e-6, atol=0)


def test_nan_and_infinity_reach_only_their_own_rows_and_columns(library):
    a, b = torch.randn(7, 5), torch.randn(5, 19)
    a[2, 1], b[3, 17] = torch.nan, torch.inf
    torch.testing.assert_close(product(library, a, b), a @ b, equal_nan=True)


def mostly_zeros(matrix, kept=0.15):
    return matrix.mul_(torch.rand(matrix.shape) < kept)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_sparse_left_operand_in_every_layout(library, left, right):
    for height, width, depth in [(64, 192, 16), (65, 193, 64), (67, 277, 65), (259, 811, 397)]:
        a, b, bias = mostly_zeros(LAYOUTS[left](height, depth)), LAYOUTS[right](depth, width), torch.randn(width)
        assert_matches(product(library, a, b), a.double() @ b.double())
        assert_matches(product(library, a, b, bias), a.double() @ b.double() + bias)


def test_every_width_of_a_sparse_tile_and_any_number_of_threads(library):
    a = mostly_zeros(torch.randn(70, 530))
    for width in range(192, 400, 7):
        b = torch.randn(530, width)
        alone = product(library, a, b, threads=1)
        assert_matches(alone, a.double() @ b.double())
        assert all(torch.equal(product(library, a, b, threads=threads), alone) for threads in (2, 3, 7, 64))


def test_a_sparse_operand_takes_the_kernel_that_sums_in_shorter_blocks(library):
    """Only the rounding tells: one sum of these terms loses every 1, and a block without 2**24 keeps them."""
    a, b = torch.zeros(64, 256), torch.ones(256, 192)
    a[:, 0], a[:, -16:] = 2**24, 1
    assert product(library, a, b).unique().tolist() == [2**24 + 16]
    assert product(library, a + 1e-30, b).unique().tolist() == [2**24]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sparse_operand_with_rows_and_depths_marked_as_zero(library, layout):
    nonzero = torch.rand(331) < 0.4
    a, other, weight, addend = (LAYOUTS[layout](*shape) for shape in [(331, 73), (331, 203), (73, 203), (331, 203)])
    clean = mostly_zeros(a).double() * nonzero[:, None]
    a[~nonzero] = torch.nan
    assert_matches(product(library, a, weight, addend, rows=nonzero), clean @ weight.double() + addend)
    assert_matches(product(library, a.T, other, depths=nonzero), clean.T @ other.double())


@pytest.mark.parametrize("depth", [64, 101])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_the_zeros_of_a_sparse_operand_still_turn_infinities_into_nan(library, value, depth):
    a, b = mostly_zeros(torch.randn(65, depth)), torch.randn(depth, 203)
    a[2, 1] = b[3, 17] = b[-1, -1] = value
    expected = a.double() @ b.double()
    assert expected[:, [17, -1]].isnan().sum() > 65
    torch.testing.assert_close(product(library, a, b), expected.float(), equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": torch.ones(4, 2)}, "cannot be multiplied"),
        ({"b": torch.ones(3)}, "cannot be multiplied"),
        ({"addend": torch.ones(3)}, "does not broadcast"),
        ({"shape": torch.tensor([3])}, "cannot take the shape"),
        ({"rows": torch.ones(3).bool()}, "length of its axis"),
        ({"depths": torch.ones(2).bool()}, "length of its axis"),
    ],
)
def test_bad_operands_are_refused(library, arguments, message):
    with pytest.raises(Exception, match=message):
        product(library, **{"a": torch.ones(2, 3), "b": torch.ones(3, 2), **arguments})


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize(("height", "width"), [(4, 16), (17, 3), (70, 64)])
def test_a_small_result_is_shared_out_by_depth_with_the_same_bits(library, left, height, width):
    a, b, addend = LAYOUTS[left](height, 4001), torch.randn(4001, width), torch.randn(height, width)
    rows, depths = torch.rand(height) < 0.9, torch.rand(4001) < 0.9
    expected = (a * rows[:, None] * depths).double() @ b.double()
    for start in (None, addend):
        alone, shared = (product(library, a, b, start, rows, depths, threads=threads) for threads in (1, 3))
        assert torch.equal(alone, shared)
        assert_matches(shared, expected if start is None else expected + start)
