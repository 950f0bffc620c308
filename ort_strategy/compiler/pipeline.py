"""Every pass between tracing and running, in order."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ort_strategy.compiler.capture.operators import core_decompositions, is_composite
from ort_strategy.compiler.fusion import fuse_rows
from ort_strategy.compiler.lowering import Census, lower
from ort_strategy.compiler.products import use_native_products
from ort_strategy.compiler.reference import obstacle_to_comparison, reference_for
from ort_strategy.compiler.rewrites import (
    attention,
    cross_entropy,
    dropout,
    gradients,
    images,
    norms,
    projected_loss,
    selections,
    sparse_gradients,
    tied_embeddings,
)
from ort_strategy.compiler.rewrites.subgraphs import with_subgraph
from ort_strategy.compiler.scheduling import schedule
from ort_strategy.ir import Graph
from ort_strategy.options import Options
from ort_strategy.runtime.comparison import Reference
from ort_strategy.runtime.plan import Plan
from ort_strategy.runtime.target import Target
from ort_strategy.symbolics import Builder, symbolic_for
from ort_strategy.symbolics.registry import user_gradients, user_symbolics

aten = torch.ops.aten

SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.batch_norm.default: norms.in_float32,
    aten.cross_entropy_loss.default: cross_entropy.cross_entropy,
    aten.dropout.default: dropout.dropout,
    aten.embedding_backward.default: sparse_gradients.embedding_backward,
    aten.group_norm.default: norms.in_float32,
    aten.instance_norm.default: norms.in_float32,
    aten.layer_norm.default: norms.in_float32,
    aten.scaled_dot_product_attention.default: attention.attention,
}
"""Traced in place of an operator, after autocast and before autograd.

Each takes the options, the target, the original operator and its arguments, and gives results with eager's strides.
"""

JOINT_REWRITES: Sequence[Callable[[Graph, Target], None]] = (
    projected_loss.drop_logits,
    images.forget_pooled_inputs,
    images.repeat_batch_norms,
    sparse_gradients.mark_sparse_values,
)
"""On ATen operators, while forward and backward are one graph."""

BACKWARD_REWRITES: Sequence[Callable[[Graph, Target], None]] = (projected_loss.fuse_logit_gradients,)
"""On the ATen operators of a backward graph, once it is known which results have a gradient."""

FUSIONS: Sequence[Callable[[Builder], None]] = (use_native_products, tied_embeddings.fold_addends, fuse_rows)
"""On primitives, where there are native kernels."""


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    census: Census
    reference: Reference | None
    """What the first call is compared with, on a target that is not proven."""


def simplify(module: fx.GraphModule, options: Options, target: Target) -> None:
    """On Dynamo's graph. An operator that the user has redefined may not treat positions alike."""
    if not user_symbolics() and not user_gradients():
        selections.select_early(module, may_redraw=target.kernels is not None and not options.torch_rng)


def overrides(options: Options, target: Target) -> dict[Any, Callable[..., Any]]:
    """What tracing calls in place of an operator. The user's registrations come before the package's."""
    table: dict[Any, Callable[..., Any]] = {op: functools.partial(f, options, target) for op, f in SUBSTITUTES.items()}
    table |= {op: functools.partial(with_subgraph, f) for op, f in user_symbolics().items() if is_composite(op)}
    for op, rule in user_gradients().items():
        table[op] = functools.partial(gradients.with_gradient, op, rule, table.get(op))
    return table


def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator with a symbolic stays whole."""
    return {op: rule for op, rule in core_decompositions().items() if symbolic_for(op) is None}


def rewrite(graph: Graph, rewrites: Sequence[Callable[[Graph, Target], None]], target: Target) -> None:
    for each in rewrites:
        _run(each, graph, graph, target)


def compile_plan(
    graph: Graph, target: Target, activations: Collection[int] = (), refusal: str | None = None
) -> Compiled:
    """Lower, fuse and schedule an ATen graph. `activations` are the positions of inputs worth freeing early."""
    if not target.proven:
        refusal = refusal or obstacle_to_comparison(graph)
    reference = None if target.proven or refusal else reference_for(graph, target)
    g, census = lower(graph, target, refusal)
    for fusion in FUSIONS if target.kernels else ():
        _run(fusion, g.graph, g)
    plan = schedule(g.graph, target, [g.graph.inputs[position] for position in activations])
    return Compiled(plan, census, reference)


def _run(compiler_pass: Callable[..., None], graph: Graph, *arguments: Any) -> None:
    try:
        compiler_pass(*arguments)
        graph.check()
    except Exception as error:
        error.add_note(f"in ort-strategy's pass {compiler_pass.__module__}.{compiler_pass.__name__}")
        raise
