from functools import partial

import onnx
import pytest
import torch
import torch.nn.functional as F
from kernel_use import Calls, leaf, matches_eager, needs_kernels, running_on_ort

from ort_strategy import ORTModule

pytestmark = needs_kernels

LABELS = torch.tensor([[3, -100, 0], [10, 3, -100]])


def head(features, weight, bias, labels, returns_logits=False, **options):
    logits = F.linear(features, weight, bias)
    loss = F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1), **options)
    return (loss, logits) if returns_logits else loss


def operands():
    return [leaf(2, 3, 7), leaf(11, 7), leaf(11)]


@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.1}, {"reduction": "none", "weight": torch.linspace(0.5, 2, 11)}, {"reduction": "sum"}],
    ids=["smoothed", "weighted rows", "sum"],
)
def test_classes_in_the_middle(options):
    forward, backward = matches_eager(partial(F.cross_entropy, **options), leaf(2, 11, 3), LABELS)
    assert forward["CrossEntropy"] == backward["CrossEntropyGradient"] == 1


def test_half_precision_logits():
    assert (
        "CrossEntropy"
        in matches_eager(F.cross_entropy, leaf(2, 11, 3, dtype=torch.bfloat16), LABELS, tolerance=2e-2)[0]
    )


def test_float64_and_probabilities_are_left_to_the_general_operators():
    def function(logits, probabilities):
        return F.cross_entropy(logits.double(), LABELS[0]) + F.cross_entropy(logits, probabilities)

    assert "CrossEntropy" not in matches_eager(function, leaf(3, 11), torch.rand(3, 11))[0]


@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)], ids=["all trained", "frozen features", "frozen head"])
@pytest.mark.parametrize("returns_logits", [False, True])
def test_the_gradient_of_the_logits_is_never_made(returns_logits, frozen):
    inputs = [x.requires_grad_(position not in frozen) for position, x in enumerate(operands())]
    forward, backward = matches_eager(partial(head, returns_logits=returns_logits), *inputs, LABELS)
    assert not {"CrossEntropyGradient", "Product", "Gemm"} & backward.keys()
    assert backward["ProjectedCrossEntropyGradient"] == returns_logits
    assert forward["ProjectedCrossEntropy"] == (not returns_logits)


def test_rows_with_gradients_of_their_own_are_projected_again():
    forward, backward = matches_eager(partial(head, reduction="none"), *operands(), LABELS)
    assert forward["ProjectedCrossEntropy"] == backward["ProjectedCrossEntropy"] == 1


def test_evaluation_keeps_no_logits():
    with torch.no_grad():
        assert "ProjectedCrossEntropy" in matches_eager(head, *operands(), LABELS)[0]


@pytest.mark.parametrize("returns_logits", [False, True])
def test_square_operands_laid_out_by_column(returns_logits):
    def function(features, weight, labels):
        logits = features.T @ weight
        return F.cross_entropy(logits, labels), logits if returns_logits else weight * 2

    assert "CrossEntropyGradient" not in matches_eager(function, leaf(5, 5), leaf(5, 5), torch.randint(5, (5,)))[1]


def test_logits_that_get_a_gradient_of_their_own():
    assert "CrossEntropyGradient" in matches_eager(partial(head, returns_logits=True), *operands(), LABELS, used=2)[1]


@pytest.mark.parametrize("returns_logits", [False, True])
def test_with_every_label_ignored_the_loss_is_nan_and_the_gradients_zero(returns_logits):
    matches_eager(partial(head, returns_logits=returns_logits), *operands(), torch.full_like(LABELS, -100))


@pytest.mark.parametrize("label", [-1, 11])
def test_a_label_that_is_no_class_raises_as_in_eager(label):
    module = running_on_ort(head, *operands(), LABELS)
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        module(*operands(), torch.full_like(LABELS, label))


@pytest.mark.parametrize("padding_idx", [None, 3])
def test_a_tied_embedding_adds_to_the_gradient_of_the_projection(padding_idx, tmp_path):
    def tied(table):
        return head(F.embedding(LABELS.clamp(min=0), table, padding_idx), table, None, LABELS, returns_logits=True)

    matches_eager(tied, leaf(11, 7))
    ORTModule(Calls(tied), {"save_onnx": tmp_path})(leaf(11, 7))[0].backward()
    nodes = [node for file in tmp_path.glob("*_backward*.onnx") for node in onnx.load(file).graph.node]
    assert (nodes[-1].op_type, len(nodes[-1].input)) == ("EmbeddingGrad", 4)
