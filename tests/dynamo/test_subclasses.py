"""Tensor subclasses whose `__torch_function__` Dynamo cannot trace, as those of medical imaging are."""

import pytest
import torch
import torch.nn.functional as F
from capture_kit import Net, Pair, products_in_torch, step
from torch import nn

from ort_strategy import UnsupportedError
from ort_strategy.errors import ORTWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*outside any graph")


class Scan(torch.Tensor):
    @property
    def meta(self):
        return vars(self).get("notes", {})

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        result = super().__torch_function__(function, kinds, args, kwargs or {})
        if isinstance(result, Scan):
            result.notes = dict(next((x.meta for x in args if isinstance(x, Scan)), {}))
            result = result.afterwards(function)
        return result

    def afterwards(self, function):
        return self


class Scaling(Scan):
    def afterwards(self, function):
        return self * self.meta["factor"] if function is F.linear else self


class Counting(Scan):
    def afterwards(self, function):
        self.notes["factor"] += function is F.linear
        return self


def scan(rows=5, kind=Scan, **notes):
    x = torch.randn(rows, 4).as_subclass(kind)
    x.notes = notes
    return x


def assert_as_eager(pair, *inputs):
    actual, expected = (step(model, *inputs) for model in (pair.ort, pair.eager))
    assert [(type(x), getattr(x, "meta", 0)) for x in actual[0]] == [
        (type(x), getattr(x, "meta", 0)) for x in expected[0]
    ]
    torch.testing.assert_close(actual, expected)


def test_one_graph_serves_each_batch_and_hands_its_metadata_on():
    pair = Pair(Net(lambda self, h: self.norm(h), norm=nn.BatchNorm1d(8)), strict=True)
    for rows in (5, 7, 3):
        assert_as_eager(pair, scan(rows, spacing=rows))
    assert pair.model.norm.num_batches_tracked == 3
    assert pair.report.exports == 1 and products_in_torch(lambda: step(pair.ort, scan())) == 0
    assert_as_eager(pair, torch.randn(5, 4))


def test_operators_in_place_stay_in_the_graph():
    def residual(self, hidden):
        y = F.relu(hidden * 2, inplace=True) * 3
        y += hidden
        y[:, :2] *= 2
        return y.flatten(1)

    pair = Pair(Net(residual), strict=True)
    assert_as_eager(pair, scan(spacing=2))
    assert pair.report.ort_calls == 2


def test_a_result_that_does_not_come_from_it_stays_plain():
    class Penalised(Net):
        def forward(self, x):
            return super().forward(x), self.last.weight.square().sum()

    pair = Pair(Penalised(), strict=True)
    assert_as_eager(pair, scan(spacing=2))
    assert pair.report.ort_calls == 2


class Merging(Scan):
    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        result = super().__torch_function__(function, kinds, args, kwargs)
        if isinstance(result, Scan):
            result.notes = {key: value for x in args[::-1] if isinstance(x, Scan) for key, value in x.meta.items()}
        return result


@pytest.mark.parametrize("kind", [Scan, Merging])
def test_each_result_gets_the_metadata_of_the_inputs_that_it_comes_from(kind):
    class Supervised(Net):
        def forward(self, image, label):
            y, target = super().forward(image), label[:, :3].sin() / image.shape[0]
            return y, target, (y - target).square(), target * y

    pair = Pair(Supervised(), strict=True)
    assert_as_eager(pair, scan(kind=kind, name="same"), scan(kind=kind, name="same"))
    assert_as_eager(pair, scan(kind=kind, name="image", spacing=2), scan(kind=kind, name="label", classes=3))
    assert (pair.report.exports, pair.report.ort_calls) == (1, 4)


def test_the_trial_leaves_the_random_numbers_alone():
    pair, x, results = Pair(Net(lambda self, h: F.dropout(h)), torch_rng=True, strict=True), scan(), []
    for model in (pair.ort, pair.eager):
        torch.manual_seed(1)
        results.append(step(model, x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", [Scaling, Counting])
def test_a_subclass_that_does_more_runs_in_torch(kind):
    pair = Pair(Net())
    with pytest.warns(ORTWarning, match=f"{kind.__name__} does more than hand its metadata on"):
        assert_as_eager(pair, scan(kind=kind, factor=1))
    assert_as_eager(pair, scan(kind=kind, factor=3))
    assert pair.report.arithmetic.on_ort == 0
    with pytest.raises(UnsupportedError, match="Pass plain tensors"):
        Pair(Net(), strict=True).ort(scan(kind=kind, factor=1))


@pytest.mark.parametrize(
    "question",
    [
        lambda h: isinstance(h, Scan),
        lambda h: type(h) is Scan,
        lambda h: hasattr(h, "meta"),
        lambda h: getattr(h, "notes", {}).get("spacing", 0),
    ],
    ids=["isinstance", "type", "hasattr", "getattr"],
)
def test_a_model_that_asks_gets_the_true_answer(question):
    pair = Pair(Net(lambda self, h: h * 2 if question(h) else h))
    assert_as_eager(pair, scan(spacing=2))
    assert products_in_torch(lambda: step(pair.ort, scan(spacing=2))) == 0
