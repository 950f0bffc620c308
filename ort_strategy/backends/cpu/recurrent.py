"""LSTMs, GRUs and plain recurrent layers, padded or packed, with one kernel for all the steps of each direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ort_strategy.backends.cpu.bfloat16 import Bfloat16
from ort_strategy.backends.cpu.symbolics import native
from ort_strategy.ops import Builder
from ort_strategy.ops import Tensor as Lowered
from ort_strategy.ops.backend import Backend, Substitute, can_fuse
from ort_strategy.ops.recurrence import RECURRENCE, RECURRENCE_GRADIENT, RECURRENT_LAYERS
from ort_strategy.options import Options

aten = torch.ops.aten


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: dict[str, Any], precision: torch.dtype, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        _, _, weight, bias, batch_sizes = tensors
        output, final, previous, saved = RECURRENCE(*tensors, **settings)
        ctx.settings, ctx.precision, ctx.has_bias = settings, precision, bias is not None
        ctx.save_for_backward(weight, previous, saved, batch_sizes)
        return output, final

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, previous, *others = ctx.saved_tensors
        d_input, d_hidden, d_initial = RECURRENCE_GRADIENT(*gradients, weight, previous, *others, **ctx.settings)
        d_hidden = d_hidden if d_hidden.shape[1] else d_input
        d_weight = (d_hidden.to(ctx.precision).T @ previous.to(ctx.precision)).float()
        return None, None, d_input, d_initial, d_weight, d_hidden.sum(0) if ctx.has_bias else None, None


def _layers(
    op: Any, options: Options, backend: Backend, original: Callable[..., Any], x: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    cell, is_packed = op.overloadpacket.__name__, op is op.overloadpacket.data
    # A packed call has the batch sizes first, and no `batch_first` at the end.
    given: Any = (*arguments, False) if is_packed else (None, *arguments)
    batch_sizes, state, weights, has_bias, layers, p, training, bidirectional, batch_first = given
    states, directions, each = state if cell == "lstm" else [state], 1 + bidirectional, 4 if has_bias else 2
    precision = _precision(backend, [x, *states, *weights])
    has_projections = len(weights) != layers * directions * each
    steps = x.transpose(0, 1) if batch_first else x
    fits = x.dim() == (2 if is_packed else 3) and (is_packed or states[0].shape[1] == steps.shape[1])
    if precision is None or has_projections or not fits or x.numel() == 0:
        return original(x, *arguments)

    in_bfloat16 = precision is torch.bfloat16 and Bfloat16.on(backend) is Bfloat16.NATIVE
    rows, finals = steps.flatten(0, -2), []
    for layer in range(layers):
        rows, outputs = torch.dropout(rows, p, True) if layer and p and training else rows, []
        for direction in range(directions):
            index = layer * directions + direction
            input_weight, weight, *biases = weights[index * each : (index + 1) * each]
            input_bias, bias = (biases[0].to(precision), biases[1].float()) if biases else (None, None)
            terms = F.linear(rows.to(precision), input_weight.to(precision), input_bias).float()
            initial = torch.stack([part[index] for part in states]).float()
            settings = {"cell": cell, "reverse": bool(direction), "bfloat16": in_bfloat16}
            # Autocast saves a rounded copy, which a later change to the weight does not reach.
            weight = weight.to(precision).float()
            output, final = _Recurrence.apply(settings, precision, terms, initial, weight, bias, batch_sizes)
            outputs.append(output)
            finals.append(final)
        rows = torch.cat(outputs, 1) if bidirectional else outputs[0]
    # Eager adds a gated cell's state to its products, which widens them, unless oneDNN does the whole layer.
    is_widened = cell == "gru" or (cell == "lstm" and (is_packed or not torch.backends.mkldnn.enabled))
    dtype = torch.promote_types(precision, states[-1].dtype) if is_widened else precision
    # Its results are no views, so they may be changed in place.
    steps = aten._unsafe_view(rows.to(dtype), [*steps.shape[:-1], rows.shape[1]])
    return steps.transpose(0, 1) if batch_first else steps, *(state.to(dtype) for state in _stacked(finals))


def _precision(backend: Backend, tensors: Sequence[Tensor]) -> torch.dtype | None:
    """That of the products, if the kernels can take these tensors. States and gates are float32 in any case."""
    if not all(can_fuse(backend, x) for x in tensors):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return tensors[0].dtype if len({x.dtype for x in tensors}) == 1 else None


def _stacked(finals: Sequence[Tensor]) -> list[Tensor]:
    return [torch.stack(parts) for parts in zip(*(final.unbind() for final in finals), strict=True)]


SUBSTITUTES: dict[Any, Substitute] = {op: functools.partial(_layers, op) for op in RECURRENT_LAYERS}


@native(RECURRENCE)
def recurrence_kernel(g: Builder, *inputs: Lowered | None, **settings: Any) -> tuple[Lowered, ...]:
    return g.native("Recurrence", *inputs, results=[(x.dtype, x.shape) for x in g.results], **settings)


@native(RECURRENCE_GRADIENT)
def gradient_kernel(g: Builder, *inputs: Lowered | None, **settings: Any) -> tuple[Lowered, ...]:
    return g.native("RecurrenceGradient", *inputs, results=[(x.dtype, x.shape) for x in g.results], **settings)
