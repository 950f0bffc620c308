import pytest
import torch
from native_nodes import each_library, run_node, strided

pytestmark = each_library
SHAPES = [(1, 1, 1), (70, 300, 1), (3, 5, 600), (0, 4, 2)]


def gather(library, x, index, **attributes):
    return run_node(library, "GatherAlong", [*strided(x), *strided(index), torch.tensor(index.shape)], **attributes)[0]


def scatter(library, x, index, values, **attributes):
    inputs = [*strided(x), *strided(index), *strided(values), torch.tensor(x.shape)]
    return run_node(library, "ScatterAlong", inputs, **attributes)[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_gathers_and_scatters_match_torch(library, shape):
    x = torch.randn(shape[::-1]).permute(2, 1, 0)
    index = torch.randint(shape[1], ((shape[0] + 1) // 2, 7, shape[2]))
    values = torch.randn(index.shape)
    assert torch.equal(gather(library, x, index), x.gather(1, index))
    assert torch.equal(gather(library, x, index - shape[1], may_be_negative=1), x.gather(1, index))
    torch.testing.assert_close(scatter(library, x, index, values, adds=1), x.scatter_add(1, index, values))
    ones = torch.ones(()).expand(shape)
    assert torch.equal(scatter(library, ones, index, values), ones.scatter(1, index, values))


@pytest.mark.parametrize("position", [-1, 4])
def test_a_position_out_of_range_is_an_error(library, position):
    x, index = torch.ones(1, 4, 1), torch.tensor([[[position]]])
    with pytest.raises(Exception, match="index out of range"):
        gather(library, x, index)
    with pytest.raises(Exception, match="index out of range"):
        scatter(library, x, index, torch.ones(1, 1, 1))


def test_shapes_that_do_not_fit_are_an_error(library):
    x, index = torch.ones(1, 4, 1), torch.zeros(2, 1, 1, dtype=torch.int64)
    with pytest.raises(Exception, match="needs a line of the input"):
        gather(library, x, index)
    with pytest.raises(Exception, match="a value for each position"):
        scatter(library, x, index[:1], x)
    with pytest.raises(Exception, match="does not fit"):
        run_node(library, "DoubleSumAlong", [x.double(), torch.tensor([2])], [torch.float64])


@pytest.mark.parametrize("shape", SHAPES)
def test_sums_and_first_positions_match_torch(library, shape):
    integers, sizes = torch.randint(-(2**62), 2**62, shape), torch.tensor(shape[::2])
    assert torch.equal(run_node(library, "IntegerSumAlong", [integers, sizes], [torch.int64])[0], integers.sum(1))
    x = torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(run_node(library, "DoubleSumAlong", [x, sizes], [torch.float64])[0], x.sum(1))
    ties = x.float().round().masked_fill(x > 3, torch.nan)
    assert torch.equal(run_node(library, "FindAlong", [*strided(ties), ties.amax(1)], [torch.int64])[0], ties.argmax(1))


@pytest.mark.parametrize(("remainder", "operator"), [(0, int.__floordiv__), (1, int.__mod__)])
def test_integers_divide_as_in_python(library, remainder, operator):
    def divide(x, y):
        return run_node(library, "IntegerDivision", [x, y], [torch.int64], remainder=remainder)[0].tolist()

    x, y = torch.cartesian_prod(torch.tensor([0, 8, 9, -9, 2**63 - 1]), torch.tensor([1, -1, 4, -4, -(2**63)])).T
    assert divide(x, y) == list(map(operator, x.tolist(), y.tolist()))
    assert divide(torch.tensor([-(2**63)]), torch.tensor(-1)) == [0 if remainder else -(2**63)]
    with pytest.raises(Exception, match="division by zero"):
        divide(x, torch.tensor(0))
