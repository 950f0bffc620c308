"""The graph of forward and backward that AOTAutograd traces."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor, fx

from ort_strategy.aot.checkpoints import recomputes_a_change
from ort_strategy.aot.conversion import convert
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import Graph, Signature
from ort_strategy.torch_compat.aot import analyse, capture_joint, prepare_module
from ort_strategy.torch_compat.floats import tensorify_floats
from ort_strategy.torch_compat.patches.operators import draws_and_checks_kept, mend_logsumexp_dtype
from ort_strategy.torch_compat.private import descriptors

_TOKENS = (
    descriptors.ForwardTokenAOTInput,
    descriptors.BackwardTokenAOTInput,
    descriptors.ForwardTokenAOTOutput,
    descriptors.BackwardTokenAOTOutput,
)


class Joint:
    """Making one traces `module`. A block's floats are left to the graph that it is part of."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], decompositions: dict[Any, Any], *, is_block: bool = False
    ) -> None:
        function, held, _, _, fakes, descriptions, aot_config, fake_mode, shape_env, *_ = prepare_module(
            module, inputs, decompositions
        )
        if held:
            raise UnsupportedError("its graph holds parameters of its own")
        with contextlib.ExitStack() as stack:
            if shape_env is not None:
                # Dynamo saw only forward. The gradient of `x[mask] = y` has a size that depends on the mask.
                settings = shape_env.settings
                stack.callback(setattr, shape_env, "settings", settings)
                shape_env.settings = replace(settings, allow_dynamic_output_shape_ops=True, allow_scalar_outputs=True)
            self.state = analyse(stack, function, fakes, descriptions, aot_config, fake_mode, shape_env)
            with draws_and_checks_kept():
                captured = capture_joint(self.state, function)
                if not is_block:
                    tensorify_floats(captured.graph_module)
            if captured.maybe_subclass_meta is not None:
                raise UnsupportedError("it takes or returns a tensor subclass")
            mend_logsumexp_dtype(captured.graph_module.graph)
        self.wrappers = [wrapper for wrapper in captured.wrappers if wrapper.needs_post_compile]
        self._module = captured.graph_module
        placeholders, output = self._module.graph.find_nodes(op="placeholder"), self._module.graph.output_node()
        self._inputs = [node for node in placeholders if not isinstance(node.meta["desc"], _TOKENS)]
        outputs = zip(output.args[0], output.meta["desc"], strict=True)
        self._outputs = [pair for pair in outputs if not isinstance(pair[1], _TOKENS)]

    @functools.cached_property
    def signature(self) -> Signature:
        metadata, described = self.state.fw_metadata, [description for _, description in self._outputs]
        tangents = [x.meta["desc"] for x in self._inputs if isinstance(x.meta["desc"], descriptors.TangentAOTInput)]
        return Signature(
            arguments=len(self._inputs) - len(tangents),
            results=metadata.num_mutated_inp_runtime_indices + metadata.num_outputs + metadata.num_intermediate_bases,
            differentiable=tuple(described.index(tangent.output) for tangent in tangents),
            mutated=tuple(metadata.mutated_inp_runtime_indices),
        )

    @property
    def is_self_contained(self) -> bool:
        """Whether its results are new tensors, and its only other effect is to change the data of buffers."""
        metadata = self.state.fw_metadata
        changes_more = any(x.mutates_metadata or (x.mutates_data and x.requires_grad) for x in metadata.input_info)
        has_views = metadata.num_outputs_aliased or metadata.num_intermediate_bases
        has_effects = metadata.tokens or metadata.grad_enabled_mutation is not None
        return not (changes_more or has_views or has_effects or self.wrappers)

    @property
    def result_examples(self) -> list[Tensor]:
        return [node.meta["val"] for node, _ in self._outputs[: self.signature.results]]

    @property
    def tangent_examples(self) -> list[Tensor]:
        return [node.meta["val"] for node in self._inputs[self.signature.arguments :]]

    @property
    def gradient_examples(self) -> list[Tensor | None]:
        return [node and node.meta["val"] for node, _ in self._outputs[self.signature.results :]]

    def convert(self, symbols: Collection[sympy.Symbol] = ()) -> Graph:
        """`symbols` are known without being read off its inputs."""
        signature, returned = self.signature, [node for node, _ in self._outputs]
        changes = {self._inputs[position]: new for position, new in zip(signature.mutated, returned, strict=False)}
        if signature.differentiable and changes and recomputes_a_change(self._module, changes):
            raise UnsupportedError(
                "a checkpointed function changes a buffer, as batch norm does, and eager changes it again in backward. "
                "Options(memory_budget=...) saves memory without that"
            )
        backward = _backward_nodes(self._module, returned[: signature.results]) if signature.differentiable else set()
        return convert(self._module, self._inputs, returned, backward, symbols)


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
