import pytest
import torch
from native_nodes import each_library, run_node, strided

pytestmark = each_library


def nonzero_rows(library, *inputs):
    return run_node(library, "NonzeroRows", inputs, [torch.bool])[0].nonzero().flatten().tolist()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (7, 67), (521, 131)])
@pytest.mark.parametrize("transposed", [False, True])
def test_finds_rows_with_a_single_nonzero(library, shape, transposed):
    torch.manual_seed(0)
    matrix = (torch.rand(shape) < 0.01).float()
    matrix = matrix.T if transposed else matrix
    assert nonzero_rows(library, *strided(matrix)) == matrix.any(1).nonzero().flatten().tolist()


def test_nan_and_denormals_are_nonzero_and_negative_zero_is_not(library):
    matrix = torch.tensor([[0, torch.nan], [-0.0, -0.0], [0, 1e-45], [torch.nan, 0]])
    assert nonzero_rows(library, matrix) == [0, 2, 3]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ([0, 2, 4, 3, 1], "outside its buffer"),
        ([-1, 1, 1, 1, 1], "outside its buffer"),
        ([2, 2, 3, -3, 1], "outside its buffer"),
        ([0, 5, 1, 2**62, 1], "outside its buffer"),
        ([0, -2, 3, 3, 1], "negative"),
        ([0, 2, 3, 3], "offset, sizes"),
    ],
)
def test_a_bad_layout_is_refused(library, layout, message):
    with pytest.raises(Exception, match=message):
        nonzero_rows(library, torch.ones(6), torch.tensor(layout))
