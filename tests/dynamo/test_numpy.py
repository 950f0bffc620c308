"""NumPy in `forward` has its own values and types."""

import numpy
import pytest
import torch
from eager_kit import Body, assert_as_eager, steps

pytestmark = pytest.mark.filterwarnings("ignore::ort_strategy.ORTWarning")


def test_numpy_gives_its_own_values_and_types():
    def forward(self, x):
        self.decay *= numpy.exp(-0.1)
        self.width = numpy.sqrt(x.shape[1])
        return self.first(x) * self.decay + torch.from_numpy(numpy.floor(numpy.arange(1, 6) / 41 * 41))

    def script(model):
        log = [(steps(model, 1), model.decay, model.width) for _ in range(3)]
        return log, [type(x).__name__ for x in log[-1][1:]]

    assert_as_eager(lambda: Body(forward, decay=1.0), script)


def test_numpys_scalars_end_no_graph():
    def script(model):
        return [(setattr(model, "ramp", numpy.tanh(number)), steps(model, 1)) for number in (0.1, 0.2, 0.3)]

    found = assert_as_eager(lambda: Body(lambda self, x: self.first(x) * self.ramp / numpy.sqrt(x.shape[1])), script)
    assert (found.exports, found.graph_breaks) == (1, ())
