"""Differentiates a Dynamo graph with AOTAutograd, up to the point where torch would compile it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from ort_strategy.aot.blocks import Block, inline_blocks, tracing_blocks
from ort_strategy.aot.joint import Joint
from ort_strategy.aot.outlining import outline
from ort_strategy.aot.weights import WeightsNeeded, hide_weights
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Signature
from ort_strategy.runtime.autocast import autocast_restored_on_error
from ort_strategy.torch_compat.operators import overriding
from ort_strategy.torch_compat.patches.library_globals import patched_methods_called_once
from ort_strategy.torch_compat.patches.operators import MENDED_OPERATORS, linalg_errors_kept
from ort_strategy.torch_compat.patches.speedups import quick_tracing
from ort_strategy.torch_compat.private import (
    AOTConfig,
    RestartAnalysis,
    RuntimeWrapper,
    ViewAndMutationMeta,
    compiled_autograd,
    functorch_config,
    is_any_autocast_enabled,
    post_compile,
)
from ort_strategy.torch_compat.shapes import mark_symbolic

Boxed = Callable[[list[Any]], Sequence[Any]]

_log = logging.getLogger("ort_strategy.blocks")
_tracing = ContextVar("tracing", default=False)


def is_tracing() -> bool:
    """Whether the caller is being traced for ONNX Runtime, as against another backend or exporter."""
    return _tracing.get()


@dataclass(frozen=True)
class Convention:
    """What lies between a pure graph and the code it was traced from: changes in place, and views of other tensors."""

    metadata: ViewAndMutationMeta
    config: AOTConfig
    wrappers: list[Any]
    has_backward: bool
    detached: list[int]
    autocast: bool

    @property
    def aliases(self) -> list[int]:
        """The results that only describe a view, which is then taken again in autograd's sight."""
        mutated = [self.metadata.input_info[index] for index in self.metadata.mutated_inp_runtime_indices]
        restrided = [index for index, info in enumerate(mutated) if info.mutates_metadata and not info.mutates_data]
        return restrided + [len(mutated) + index for index in self.metadata.aliased_out_indices]

    def changed_inputs(self, inputs: Sequence[Any]) -> list[int]:
        """Those whose data changes in place. If they shared memory when they were traced, torch guards on how."""
        infos = self.metadata.input_info
        return [i for i, info in enumerate(infos) if info.mutates_data] if len(infos) == len(inputs) else []

    def activations(self, inputs: Sequence[Any]) -> list[int]:
        """Those that take a gradient and are no parameters."""
        infos = self.metadata.input_info if len(self.metadata.input_info) == len(inputs) else ()
        return [i for i, info in enumerate(infos) if info.requires_grad and not isinstance(inputs[i], nn.Parameter)]

    def wrap(self, pure: Boxed) -> Callable[..., Any]:
        """A function that behaves as the Dynamo graph does."""

        def boxed(arguments: list[Any]) -> Sequence[Any]:
            return pure(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        runtime = RuntimeWrapper(self.detached, trace_joint=self.has_backward, disable_amp=self.autocast)
        wrapped, _ = post_compile([*self.wrappers, runtime], boxed, self.config, runtime_metadata=self.metadata)
        if not self._is_plain:
            return lambda *arguments: wrapped(list(arguments))
        has_backward = self.has_backward
        varying = [(i, info.dynamic_dims) for i, info in enumerate(self.metadata.output_info) if info.dynamic_dims]

        def direct(*arguments: Any) -> Sequence[Any]:
            if torch.is_grad_enabled() != has_backward:
                return wrapped(list(arguments))
            results = pure(list(arguments))
            for position, dims in varying:  # The next graph then takes these sizes as symbols at once.
                mark_symbolic(results[position], dims)
            return results

        return direct

    @property
    def _is_plain(self) -> bool:
        """Whether the pure graph is all there is to it, so that torch's wrapper would only cost time."""
        metadata = self.metadata
        changes_inputs = any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        has_views = metadata.num_outputs_aliased or metadata.num_intermediate_bases
        changes_modes = self.autocast or metadata.grad_enabled_mutation is not None
        return not (changes_inputs or has_views or changes_modes or self.wrappers or self.detached)


def trace(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    overrides: Mapping[Any, Callable[..., Any]],
    decompositions: dict[Any, Callable[..., Any]],
) -> tuple[Graph, Signature, Convention]:
    """One pure ATen graph of forward and backward. Raises `UnsupportedError` if there can be none."""
    autocast = is_any_autocast_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(quick_tracing())
        # Eager runs backward outside the autocast region.
        stack.enter_context(functorch_config.patch(backward_pass_autocast="off"))
        stack.enter_context(compiled_autograd._disable())
        stack.enter_context(overriding({**MENDED_OPERATORS, **overrides}))
        stack.enter_context(linalg_errors_kept())
        stack.enter_context(patched_methods_called_once())
        stack.callback(_tracing.reset, _tracing.set(True))
        try:
            traced = _by_blocks(module, example_inputs, decompositions)
            joint = traced[0] if traced else Joint(module, example_inputs, decompositions)
        except (RestartAnalysis, UnsupportedError):
            raise
        except Exception as error:
            gist = str(error).partition("\n")[0]
            raise UnsupportedError(f"AOTAutograd cannot trace it: {type(error).__name__}: {gist}") from error
        graph = traced[1] if traced else joint.convert()

    state, signature = joint.state, joint.signature
    metadata, gradients = state.fw_metadata, graph.outputs[signature.results :]
    # Autograd would otherwise run the history of an argument that gets no gradient.
    detached = [
        index
        for index, (info, gradient) in enumerate(zip(metadata.input_info, gradients, strict=False))
        if gradient is None and info.requires_grad and not info.is_leaf and index not in signature.mutated
    ]
    metadata.tokens = {}
    metadata.make_runtime_safe()
    # What only tracing needs is left out, so that the rest can be pickled.
    aot_config = replace(state.aot_config, decompositions=None, aot_autograd_arg_pos_to_source=None)
    return graph, signature, Convention(metadata, aot_config, joint.wrappers, state.needs_autograd, detached, autocast)


def _by_blocks(
    module: fx.GraphModule, inputs: Sequence[Any], decompositions: dict[Any, Any]
) -> tuple[Joint, Graph] | None:
    """With each repeated block traced once. None if there is none, or if only a trace of the whole will do."""
    differentiate_block = functools.partial(Joint, decompositions=decompositions, is_block=True)
    if (outlined := outline(module, functools.partial(Block, differentiate_block))) is None:
        return None

    def differentiate(given: Sequence[Any]) -> tuple[Joint, Graph]:
        with tracing_blocks(), autocast_restored_on_error(), torch.set_grad_enabled(torch.is_grad_enabled()):
            joint = Joint(outlined, given, decompositions)
            if joint.wrappers and given is not inputs:  # They merge inputs, which moves the others.
                raise WeightsNeeded
            inline_blocks(graph := joint.convert(), joint.signature)
        return joint, graph

    try:
        with contextlib.suppress(WeightsNeeded):
            return differentiate(hide_weights(outlined, inputs))
        return differentiate(inputs)
    except RestartAnalysis:
        raise
    except Exception:  # If the graph is at fault, that shows again.
        _log.info("Repeated blocks are traced one by one", exc_info=True)
        return None
