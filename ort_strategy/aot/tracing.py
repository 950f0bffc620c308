"""Differentiates a Dynamo graph with AOTAutograd, up to the point where torch would compile it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from ort_strategy.aot.checkpoints import recomputes_a_change
from ort_strategy.aot.conversion import convert
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Signature
from ort_strategy.torch_compat.aot import prepare_module
from ort_strategy.torch_compat.floats import tensorify_floats
from ort_strategy.torch_compat.operators import overriding
from ort_strategy.torch_compat.patches.operators import (
    MISSING_CHECKS,
    draws_and_checks_kept,
    linalg_errors_kept,
    mend_logsumexp_dtype,
)
from ort_strategy.torch_compat.patches.speedups import quick_tracing
from ort_strategy.torch_compat.private import (
    AOTConfig,
    AOTState,
    RestartAnalysis,
    RuntimeWrapper,
    ViewAndMutationMeta,
    aot_stage1_graph_capture,
    compiled_autograd,
    create_aot_state,
    descriptors,
    functorch_config,
    is_any_autocast_enabled,
    post_compile,
)
from ort_strategy.torch_compat.shapes import mark_symbolic

Boxed = Callable[[list[Any]], Sequence[Any]]

_TOKENS = (
    descriptors.ForwardTokenAOTInput,
    descriptors.BackwardTokenAOTInput,
    descriptors.ForwardTokenAOTOutput,
    descriptors.BackwardTokenAOTOutput,
)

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
        stack.enter_context(overriding({**MISSING_CHECKS, **overrides}))
        stack.enter_context(linalg_errors_kept())
        stack.callback(_tracing.reset, _tracing.set(True))
        try:
            state, captured = _differentiate(stack, module, example_inputs, decompositions)
        except (RestartAnalysis, UnsupportedError):
            raise
        except Exception as error:
            gist = str(error).partition("\n")[0]
            raise UnsupportedError(f"AOTAutograd cannot trace it: {type(error).__name__}: {gist}") from error
        graph, signature = _converted(captured.graph_module, state.fw_metadata)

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
    wrappers = [wrapper for wrapper in captured.wrappers if wrapper.needs_post_compile]
    convention = Convention(metadata, aot_config, wrappers, state.needs_autograd, detached, autocast)
    return graph, signature, convention


def _differentiate(
    stack: contextlib.ExitStack, module: fx.GraphModule, example_inputs: Sequence[Any], decompositions: dict[Any, Any]
) -> tuple[AOTState, Any]:
    function, held, _, _, inputs, descriptions, aot_config, fake_mode, shape_env, *_ = prepare_module(
        module, example_inputs, decompositions
    )
    if held:
        raise UnsupportedError("its graph holds parameters of its own")
    if shape_env is not None:
        # Dynamo saw only forward. The gradient of `x[mask] = y` has a size that depends on the mask.
        stack.callback(setattr, shape_env, "settings", shape_env.settings)
        shape_env.settings = replace(shape_env.settings, allow_dynamic_output_shape_ops=True, allow_scalar_outputs=True)
    state = create_aot_state(stack, function, inputs, descriptions, aot_config, fake_mode, shape_env)
    with draws_and_checks_kept():
        captured = aot_stage1_graph_capture(state, function)
        tensorify_floats(captured.graph_module)
    if captured.maybe_subclass_meta is not None:
        raise UnsupportedError("it takes or returns a tensor subclass")
    mend_logsumexp_dtype(captured.graph_module.graph)
    return state, captured


def _converted(joint: fx.GraphModule, metadata: ViewAndMutationMeta) -> tuple[Graph, Signature]:
    inputs = [node for node in joint.graph.find_nodes(op="placeholder") if not isinstance(node.meta["desc"], _TOKENS)]
    output: Any = joint.graph.output_node()
    outputs = [
        pair for pair in zip(output.args[0], output.meta["desc"], strict=True) if not isinstance(pair[1], _TOKENS)
    ]
    described = [description for _, description in outputs]
    tangents = [node.meta["desc"] for node in inputs if isinstance(node.meta["desc"], descriptors.TangentAOTInput)]
    signature = Signature(
        arguments=len(inputs) - len(tangents),
        results=metadata.num_mutated_inp_runtime_indices + metadata.num_outputs + metadata.num_intermediate_bases,
        differentiable=tuple(described.index(tangent.output) for tangent in tangents),
        mutated=tuple(metadata.mutated_inp_runtime_indices),
    )
    returned = [node for node, _ in outputs]
    changes = {inputs[position]: new for position, new in zip(signature.mutated, returned, strict=False)}
    if tangents and changes and recomputes_a_change(joint, changes):
        raise UnsupportedError(
            "a checkpointed function changes a buffer, as batch norm does, and eager changes it again in backward. "
            "Options(memory_budget=...) saves memory without that"
        )
    backward = _backward_nodes(joint, returned[: signature.results]) if tangents else set()
    return convert(joint, inputs, returned, backward), signature


def _backward_nodes(joint: fx.GraphModule, results: Sequence[Any]) -> set[fx.Node]:
    """What was traced after forward ended, unless a result needs it. Only forward's nodes are reliably tagged."""
    backward, needed = set(), set(results)
    for node in reversed(joint.graph.nodes):
        if node.meta.get("partitioner_tag") == "is_forward":
            break
        if node in needed:
            needed.update(node.all_input_nodes)
        else:
            backward.add(node)
    return backward
