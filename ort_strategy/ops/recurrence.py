"""The package's own operator for the steps of a recurrent layer in one direction, and its gradient.

Rows go step after step, as in a `PackedSequence`. Without `batch_sizes`, each step has every sequence. A state is
[2, sequences, width] for an LSTM, and [1, sequences, width] otherwise. The products that need no earlier step, which
are the input's terms and the weights' gradients, are left to the graph.
"""

from typing import Any

import torch
from torch import Tensor

from ort_strategy.torch_compat.operators import register_fake

_COMMON = "Tensor? batch_sizes, *, str cell, bool reverse, bool bfloat16"

_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define(
    f"recurrence(Tensor input_terms, Tensor initial, Tensor weight, Tensor? bias, {_COMMON}) "
    "-> (Tensor output, Tensor final, Tensor previous, Tensor saved)"
)
_library.define(
    f"recurrence_gradient(Tensor d_output, Tensor d_final, Tensor weight, Tensor previous, Tensor saved, {_COMMON}) "
    "-> (Tensor d_input_terms, Tensor d_hidden_terms, Tensor d_initial)"
)

RECURRENCE = torch.ops.ort_strategy.recurrence.default
RECURRENCE_GRADIENT = torch.ops.ort_strategy.recurrence_gradient.default

_SAVED_FOR_EACH_UNIT = {"lstm": 5, "gru": 4, "rnn_tanh": 1, "rnn_relu": 1}

RECURRENT_LAYERS = [
    getattr(getattr(torch.ops.aten, cell), x) for cell in _SAVED_FOR_EACH_UNIT for x in ("input", "data")
]
"""torch's operators, for padded sequences and for packed ones."""


@register_fake(RECURRENCE, _library)
def _traced_recurrence(input_terms: Tensor, initial: Tensor, *_: Any, cell: str, **__: Any) -> tuple[Tensor, ...]:
    rows, width = input_terms.shape[0], initial.shape[2]
    shapes = (rows, width), initial.shape, (rows, width), (rows, _SAVED_FOR_EACH_UNIT[cell] * width)
    return tuple(map(initial.new_empty, shapes))


@register_fake(RECURRENCE_GRADIENT, _library)
def _traced_gradient(
    d_output: Tensor, d_final: Tensor, weight: Tensor, *_: Any, cell: str, **__: Any
) -> tuple[Tensor, ...]:
    """Only in a GRU do the hidden state's terms have another gradient than the input's."""
    rows, gates = d_output.shape[0], weight.shape[0]
    return tuple(map(weight.new_empty, [(rows, gates), (rows, gates if cell == "gru" else 0), d_final.shape]))
