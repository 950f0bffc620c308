"""Faults and limits in the tracing of recurrent layers."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decompositions
from torch._decomp.decompositions import _rnn_helper
from torch._dynamo.variables import TorchInGraphFunctionVariable

from ort_strategy.torch_compat.dynamo import break_graph
from ort_strategy.torch_compat.names import Patch, around, optional


@optional
def lstms_of_any_length() -> Patch:
    """An LSTM whose input needs a gradient would be unrolled, although oneDNN's kernel gives that gradient too."""
    from torch._decomp.decompositions import select_one_layer_lstm_function

    def select(x: Any, *others: Any) -> Any:
        return select_one_layer_lstm_function(x.detach(), *others)

    return patch("torch._decomp.decompositions.select_one_layer_lstm_function", select)


def dropout_between_recurrent_layers() -> Patch:
    """torch's rule for tracing a recurrent module loses that dropout, so it is given one layer at a time."""

    def all_layers(x: Any, hidden: Any, weights: Any, biased: bool, layers: int, p: float, *settings: Any) -> Any:
        training, bidirectional, batch_first, step = settings
        x, finals, count = x.transpose(0, 1) if batch_first else x, [], 1 + bidirectional
        for first in range(0, layers * count, count):
            x = torch.dropout(x, p, True) if first and p and training else x
            own = hidden[first : first + count], weights[first : first + count]
            x, final = _rnn_helper(x, *own, biased, 1, 0.0, training, bidirectional, False, step)
            finals += final
        return x.transpose(0, 1) if batch_first else x, finals

    return patch("torch._decomp.decompositions._rnn_helper", all_layers)


def lstm_states_keep_their_shape() -> Patch:
    """Before 2.13, an LSTM that is unrolled gives them one more dimension."""

    def one_layer(original: Callable[..., Any], x: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
        y, finals = original(x, states, *args, **kwargs)
        return y, tuple(final.view(state.shape) for final, state in zip(finals, states, strict=True))

    return around(decompositions, "one_layer_lstm", one_layer)


def unpacking_stays_in_python() -> Patch:
    """Before 2.13, Dynamo tries to trace it, and then gives up the whole frame."""

    def call(original: Callable[..., Any], function: Any, *arguments: Any) -> Any:
        if function.value is torch._pad_packed_sequence:
            break_graph("Dynamo does not trace `pad_packed_sequence`")
        return original(function, *arguments)

    return around(TorchInGraphFunctionVariable, "call_function", call)
