"""Runs a Dynamo graph again in eager torch, for the two things that a plan cannot give."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import fx

from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Signature
from ort_strategy.runtime.autocast import autocast_restored_on_error, autocast_states
from ort_strategy.torch_compat.private import saved_tensors_hooks

Remembered = tuple[Sequence[Any], list[int | None]]
"""The arguments of a call, and the version that each had."""


class Replay:
    """Made while the graph is exported, so that it sees the autocast state that the graph is guarded on."""

    def __init__(
        self, module: fx.GraphModule, function: Callable[..., Any], signature: Signature, obstacle: str | None
    ) -> None:
        """`function` runs `module`. `obstacle` says why a second run would differ from the first, if it would."""
        self._function = function
        self._signature = signature
        self._autocast = {kind: dtype for kind, is_enabled, dtype in autocast_states() if is_enabled}
        self._takes_same_arguments = len(module.graph.find_nodes(op="placeholder")) == signature.arguments
        self._obstacle = obstacle or self._find_obstacle(module)

    def eager_error(self, arguments: Sequence[Any]) -> Exception | None:
        """What eager raises for arguments that ONNX Runtime failed on, such as an index that is out of range."""
        if not self._takes_same_arguments:
            return None
        try:
            self._call([x.clone() if i in self._signature.mutated else x for i, x in enumerate(arguments)])
        except Exception as error:
            return error
        return None

    def remember(self, arguments: Sequence[Any]) -> Remembered | None:
        """What `gradients` needs, unless hooks are offloading or dropping activations."""
        if self._obstacle or saved_tensors_hooks(True) is not None:
            return None
        return arguments, _versions(arguments)

    def gradients(
        self, remembered: Remembered | None, gradients: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """The gradients of the arguments, batched if the given ones are, and with a history if gradients are on."""
        if remembered is None:
            raise _no_double_backward(self._obstacle or "runs under saved-tensor hooks")
        arguments, versions = remembered
        if _versions(arguments) != versions:
            raise _no_double_backward("had an input changed in place after forward")
        # One argument may descend from another. Views of them do not, so each gets only its own gradient.
        with torch.enable_grad():
            wanted = {i: x.view_as(x) for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)}
            results = self._call([wanted.get(i, x) for i, x in enumerate(arguments)])
        pairs = [
            (results[i], g) for i, g in zip(self._signature.differentiable, gradients, strict=True) if g is not None
        ]
        found = {}
        if pairs:
            outputs, given = zip(*pairs, strict=True)
            taken = torch.autograd.grad(
                outputs, list(wanted.values()), given, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
            found = dict(zip(wanted, taken, strict=True))
        return [found.get(position) for position in range(len(arguments))]

    def _call(self, arguments: Sequence[Any]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            stack.enter_context(autocast_restored_on_error())
            return self._function(*arguments)

    def _find_obstacle(self, module: fx.GraphModule) -> str | None:
        if self._signature.mutated:
            return "changes a buffer or an input in place"
        results: Any = module.graph.output_node().args[0]
        if not self._takes_same_arguments or len(results) != self._signature.results:
            return "takes or returns tensors that share memory"
        graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
        targets = {getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes}
        if not targets.isdisjoint({"autograd_function_apply", "trampoline_autograd_apply"}):
            return "has a custom autograd.Function"
        return None


def _versions(arguments: Sequence[Any]) -> list[int | None]:
    try:
        return list(map(getattr, arguments, repeat("_version"), repeat(None)))
    except RuntimeError:  # A tensor that was made in inference mode has none.
        return [x._version if isinstance(x, torch.Tensor) and not x.is_inference() else None for x in arguments]


def _no_double_backward(obstacle: str) -> UnsupportedError:
    return UnsupportedError(
        f"Backward with create_graph=True or batched gradients reached an exported graph that {obstacle}, so it cannot "
        "be differentiated twice. Leave that part of the model in torch: name it in Options(exclude=...) or "
        "ORT_STRATEGY_EXCLUDE, or wrap its call in torch.compiler.disable."
    )
