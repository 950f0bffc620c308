import pytest
import torch
import torch.nn.functional as F
from native_nodes import each_library, run_node, strided

pytestmark = each_library

FLOAT = torch.float32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def labels_for(rows, classes, ignored=0.3):
    return torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)


def loss_and_gradient(library, logits, labels, scales, **attributes):
    losses, normalisers = run_node(library, "CrossEntropy", [logits, labels], [FLOAT] * 2, **attributes)
    return [losses, *run_node(library, "CrossEntropyGradient", [scales, logits, labels, normalisers], **attributes)]


def reference(logits, labels, scales, leaves, **options):
    losses = F.cross_entropy(logits, labels, reduction="none", **options)
    return [x.detach().float() for x in (losses, *torch.autograd.grad(losses, leaves, scales.to(losses)))]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("offset", [0, 30_000])
def test_loss_and_gradient(library, smoothing, offset):
    for rows, classes in [(0, 3), (1, 1), (7, 2), (5, 64), (37, 2053)]:
        logits, labels, scales = 5 * torch.randn(rows, classes) + offset, labels_for(rows, classes), torch.randn(rows)
        exact = logits.double().requires_grad_()
        torch.testing.assert_close(
            loss_and_gradient(library, logits, labels, scales, label_smoothing=smoothing),
            reference(exact, labels, scales, [exact], label_smoothing=smoothing),
            rtol=1e-5,
            atol=1e-6,
        )


def test_nan_and_infinite_logits(library):
    logits = torch.randn(6, 37)
    logits[0, 5], logits[1, 36], logits[2, 5], logits[3, 5] = torch.nan, torch.nan, torch.inf, -torch.inf
    logits[4, 0] = logits[5] = -torch.inf
    labels, scales = torch.zeros(6).long(), torch.ones(6)
    expected = reference(logits.requires_grad_(), labels, scales, [logits])
    torch.testing.assert_close(loss_and_gradient(library, logits, labels, scales), expected, equal_nan=True)


@pytest.mark.parametrize("label", [-1, 5000, -100])
def test_a_label_that_is_no_class_is_refused_on_any_thread(library, label):
    labels = torch.zeros(64).long()
    labels[-1] = label
    with pytest.raises(Exception, match="index out of range"):
        run_node(library, "CrossEntropy", [torch.zeros(64, 5000), labels], [FLOAT] * 2, ignore_index=0)


@pytest.mark.parametrize(
    ("rows", "classes", "width", "ignored"),
    [(0, 3, 2, 0), (1, 1, 1, 0), (5, 7, 0, 0), (7, 19, 5, 1), (67, 131, 37, 0.5), (613, 2053, 3, 0.05)],
)
def test_with_the_projection(library, rows, classes, width, ignored):
    features, weight, bias = torch.randn(rows, width), torch.randn(width, classes).T, torch.randn(classes)
    labels, scales = labels_for(rows, classes, ignored), torch.randn(rows)
    leaves = [x.double().requires_grad_() for x in (features, weight, bias)]
    expected = reference(F.linear(*leaves), labels, scales, leaves)

    operands = [*strided(features), *strided(weight)]
    inputs = [*operands, bias, labels, scales]
    actual = run_node(library, "ProjectedCrossEntropy", inputs, [FLOAT] * 4, wanted=[1, 1, 1])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=3e-5)
    assert torch.equal(run_node(library, "ProjectedCrossEntropy", inputs, [FLOAT] * 4, wanted=[0, 0, 0])[0], actual[0])

    logits = F.linear(features, weight, bias)
    inputs = [scales, logits, labels, run_node(library, "CrossEntropy", [logits, labels], [FLOAT] * 2)[1], *operands]
    actual = run_node(library, "ProjectedCrossEntropyGradient", inputs, [FLOAT] * 3, wanted=[1, 1, 1])
    torch.testing.assert_close(actual, expected[1:], rtol=1e-5, atol=3e-5)
    only_weight = run_node(library, "ProjectedCrossEntropyGradient", inputs, [FLOAT] * 3, wanted=[0, 1, 0])
    torch.testing.assert_close(only_weight, [torch.empty(0), actual[1], torch.empty(0)], rtol=0, atol=0)
