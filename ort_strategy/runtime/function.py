"""The node by which a compiled graph takes part in autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, cast

import torch

from ort_strategy.diagnostics.arithmetic import GraphArithmetic, active_sample, in_graph
from ort_strategy.diagnostics.statistics import active_statistics
from ort_strategy.ir import Signature
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.gradient_hooks import GradientHooks, InnerUses
from ort_strategy.runtime.replay import Replay
from ort_strategy.runtime.session import RunError
from ort_strategy.runtime.sizes import Bindings, Reading
from ort_strategy.torch_compat.dynamo import keep_in_python
from ort_strategy.torch_compat.private import (
    DisableAutocast,
    TensorAlias,
    is_functorch_wrapped_tensor,
    keeps_graph,
    unwrap_dead_wrappers,
)


@dataclass(frozen=True)
class Runner:
    """Runs a graph's plans. The forward plan returns the results, and then what backward needs."""

    signature: Signature
    symbols: Sequence[Reading]
    aliases: Sequence[int]
    inner_uses: InnerUses
    forward: Executor
    backward_for: Callable[[tuple[bool, ...]], Executor]
    """The backward plan for when only some of the differentiable results have a gradient."""
    arithmetic: GraphArithmetic
    replay: Replay

    def run(self, arguments: Sequence[Any]) -> tuple[list[Any], Bindings]:
        bindings = {reading.symbol: reading.take(arguments) for reading in self.symbols}
        try:
            if (sample := active_sample.get()) is None:
                outputs = self.forward.run(list(arguments), bindings)
            else:
                sample.graphs.append((self.arithmetic, bindings))
                with in_graph():
                    outputs = self.forward.run(list(arguments), bindings)
        except RunError as error:
            raise self.replay.eager_error(arguments) or error from None
        active_statistics.get().count_ort_calls(self.forward.sessions)
        return outputs, bindings

    def infer(self, arguments: list[Any]) -> list[Any]:
        return self.run(arguments)[0]

    def train(self, arguments: list[Any]) -> Sequence[Any]:
        hooks = GradientHooks(self.inner_uses)
        results: Sequence[Any] = _apply(self, hooks, *arguments)
        hooks.start(results)
        return results


class ORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: Runner, hooks: GradientHooks, *arguments: Any) -> tuple[Any, ...]:
        outputs, ctx.bindings = runner.run(arguments)
        ctx.runner, ctx.hooks, ctx.statistics = runner, hooks, active_statistics.get()
        ctx.arguments = runner.replay.remember(arguments)
        results, saved = outputs[: runner.signature.results], outputs[runner.signature.results :]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        for position in runner.aliases:
            results[position] = TensorAlias(results[position])
        constant = []
        for position, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                # Autograd forbids changing a view in place if a Function made it.
                results[position] = result.detach() if result._is_view() else result
                if position not in runner.signature.differentiable:
                    constant.append(results[position])
        if constant:
            ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *all_gradients: torch.Tensor | None) -> tuple[Any, ...]:
        runner: Runner = ctx.runner
        ctx.hooks.check(all_gradients)
        arguments, present = list(ctx.saved_tensors), []
        if torch.is_grad_enabled():
            gradients = [all_gradients[position] for position in runner.signature.differentiable]
            return None, None, *runner.replay.differentiable_gradients(ctx.arguments, gradients)
        if not keeps_graph():
            ctx.maybe_clear_saved_tensors()
            ctx.arguments = None
        for position in runner.signature.differentiable:
            present.append((gradient := all_gradients[position]) is not None)
            if gradient is not None:
                arguments.append(gradient.to_dense())
        backward = runner.backward_for(tuple(present))
        with DisableAutocast():
            results = backward.run(arguments, ctx.bindings)
        ctx.statistics.count_ort_calls(backward.sessions)
        return None, None, *results


keep_in_python(cast(FunctionType, ORTFunction.backward))

# Under torch.func's transforms no graph runs. Outside them, `Function.apply` only unwraps their leftovers.
_apply = super(torch.autograd.Function, ORTFunction).apply


def unwrapping_leftovers(function: Callable[..., Any], example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For tensors that escaped from a transform. Dynamo guards on that, so other graphs need not look for them."""
    if not any(isinstance(x, torch.Tensor) and is_functorch_wrapped_tensor(x) for x in example_inputs):
        return function
    return lambda *arguments: function(*unwrap_dead_wrappers(arguments))
