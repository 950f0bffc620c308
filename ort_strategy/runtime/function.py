"""The node by which a compiled graph takes part in autograd."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, cast

import torch

from ort_strategy.diagnostics.arithmetic import GraphArithmetic
from ort_strategy.diagnostics.profiling import active_sample, in_graph
from ort_strategy.diagnostics.statistics import active_statistics
from ort_strategy.diagnostics.steps import as_call_of
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Signature
from ort_strategy.runtime.arena import Demand
from ort_strategy.runtime.assumed_globals import Global, check_unchanged, values_of
from ort_strategy.runtime.executor import Executor
from ort_strategy.runtime.gradient_hooks import GradientHooks, InnerUses
from ort_strategy.runtime.input_hooks import InputHooks
from ort_strategy.runtime.plan import Stage
from ort_strategy.runtime.prefaulting import stop_prefaulting
from ort_strategy.runtime.replay import Replay
from ort_strategy.runtime.saved_tensors import Leftovers, Saving
from ort_strategy.runtime.session import AllocationError, RunError
from ort_strategy.runtime.sizes import Bindings, Reading
from ort_strategy.runtime.stages import Relay
from ort_strategy.torch_compat.dynamo import keep_in_python
from ort_strategy.torch_compat.private import (
    DisableAutocast,
    TensorAlias,
    is_batched,
    is_functorch_wrapped_tensor,
    keeps_graph,
    unwrap_dead_wrappers,
)

_EAGERS = "_ort_strategy_from_forward"


def is_eagers_error(error: Exception) -> bool:
    """Whether one of torch's operators raised it in the forward of a graph, which had then changed nothing."""
    return vars(error).pop(_EAGERS, False)


@dataclass(frozen=True)
class Runner:
    """Runs a graph's plans. The forward plan returns the results, and then what backward needs."""

    signature: Signature
    symbols: Sequence[Reading]
    aliases: Sequence[int]
    activations: Sequence[int]
    """The arguments that take a gradient and are no parameters."""
    inner_uses: InnerUses
    saving: Saving
    stages: Sequence[Stage]
    forward: Executor
    backward_for: Callable[[tuple[bool, ...]], Executor]
    """The backward plan for when only some of the differentiable results have a gradient."""
    arithmetic: GraphArithmetic
    replay: Replay
    assumed_globals: Sequence[Global]
    demand: Demand = field(default_factory=Demand)

    def run(self, arguments: Sequence[Any]) -> tuple[list[Any], Bindings]:
        bindings = {reading.symbol: reading.take(arguments) for reading in self.symbols}
        if bindings:
            self.demand.note(math.prod(filter(None, map(abs, bindings.values()))))
        try:
            if (sample := active_sample.get()) is None:
                outputs = self.forward.run(list(arguments), bindings)
            else:
                sample.graphs.append((self.arithmetic, bindings))
                with in_graph():
                    outputs = self.forward.run(list(arguments), bindings)
        except (AllocationError, torch.OutOfMemoryError, MemoryError, UnsupportedError, Warning):
            raise
        except Exception as error:
            # Anything else comes from one of torch's own operators.
            eagers = self.replay.eager_error(arguments) if isinstance(error, RunError) else error
            if eagers is not None:
                vars(eagers)[_EAGERS] = True
            raise eagers or error from None
        active_statistics.get().count_ort_calls(self.forward.sessions)
        return outputs, bindings

    def infer(self, arguments: list[Any]) -> list[Any]:
        return self.run(arguments)[0]

    def train(self, arguments: list[Any]) -> Sequence[Any]:
        stop_prefaulting()
        hooks = GradientHooks(self.inner_uses)
        if self.stages:
            relay = Relay(arguments)
            chain = relay.link(self.stages, self.activations, self.forward.plan.device)
            results: Sequence[Any] = _apply(self, hooks, relay, chain)
        else:
            results = _apply(self, hooks, None, *arguments)
        hooks.start(results)
        return results


class ORTFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: Runner, hooks: GradientHooks, relay: Relay | None, *given: Any) -> tuple[Any, ...]:
        """With a relay, the arguments are in that, and only the chain of its stages is `given`."""
        if relay:
            arguments, relay.arguments = tuple(relay.arguments), ()
        else:
            arguments, ctx.input_hooks = given, InputHooks(given, runner.activations)
        outputs, ctx.bindings = runner.run(arguments)
        ctx.runner, ctx.hooks, ctx.relay, ctx.statistics = runner, hooks, relay, active_statistics.get()
        ctx.arguments, ctx.globals = runner.replay.remember(arguments), values_of(runner.assumed_globals)
        results, saved = outputs[: runner.signature.results], outputs[runner.signature.results :]
        ctx.save_for_backward(*runner.saving.prepare(saved))
        ctx.leftovers, ctx.sample = None, active_sample.get()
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
        gradients = [all_gradients[position] for position in runner.signature.differentiable]
        present = tuple(gradient is not None for gradient in gradients)
        if not any(present):  # A later graph has an edge to this one, which no gradient has taken.
            return _handed_on(ctx, [None] * runner.signature.arguments)
        check_unchanged(runner.assumed_globals, ctx.globals)
        arguments = _saved_values(ctx, present)
        replays = torch.is_grad_enabled() or any(x is not None and is_batched(x) for x in gradients)
        if ctx.sample:
            if replays:
                ctx.sample.add_replay(runner.arithmetic, ctx.bindings)
            ctx.sample.on_backward()
        if replays:
            with as_call_of(ctx.statistics, None):
                return _handed_on(ctx, runner.replay.gradients(ctx.arguments, gradients))
        if not keeps_graph():
            _release(ctx, present)
        arguments += [gradient.to_dense() for gradient in gradients if gradient is not None]
        backward = runner.backward_for(present)
        ctx.statistics.count_ort_calls(backward.sessions)
        with DisableAutocast():
            found = backward.run(arguments, ctx.bindings)
        if ctx.relay:
            ctx.relay.start(found)
            return None, None, None, None
        return (None, None, None, *found) if all(present) else _handed_on(ctx, found)


def _saved_values(ctx: Any, present: Sequence[bool]) -> list[Any]:
    if ctx.leftovers and ctx.leftovers.serve(present):
        return list(ctx.leftovers.take(present))
    saved = list(ctx.saved_tensors)
    ctx.leftovers = None if all(present) else Leftovers(ctx.runner.saving, saved)
    return saved


def _release(ctx: Any, present: Sequence[bool]) -> None:
    ctx.maybe_clear_saved_tensors()
    if ctx.leftovers:
        ctx.leftovers.release(present)
    if not (ctx.leftovers and ctx.leftovers.results):
        ctx.leftovers = ctx.arguments = None


def _handed_on(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    """What backward returns, given the gradient of each argument."""
    if ctx.relay:
        ctx.relay.start([gradients[position] for position in stage.outputs] for stage in ctx.runner.stages)
        return None, None, None, None
    ctx.input_hooks.shield(ctx, gradients)
    return None, None, None, *gradients


keep_in_python(cast(FunctionType, ORTFunction.backward))

# Under torch.func's transforms no graph runs. Outside them, `Function.apply` only unwraps their dead wrappers.
_apply = super(torch.autograd.Function, ORTFunction).apply


def is_dead_wrapper(argument: Any) -> bool:
    """Whether it is a tensor that has escaped from a transform. Dynamo guards on that."""
    return isinstance(argument, torch.Tensor) and is_functorch_wrapped_tensor(argument)


def unwrapping_dead_wrappers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(*unwrap_dead_wrappers(arguments))
