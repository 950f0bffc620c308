"""Stock ONNX operators on ONNX Runtime's own providers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.backends.onnx import norms
from ort_strategy.backends.onnx.dropout import dropout
from ort_strategy.backends.onnx.emission import OnnxEmitter
from ort_strategy.backends.onnx.gradient_kernels import gradient_kernels
from ort_strategy.backends.onnx.placement import check_kernels
from ort_strategy.ir import Layout, Node
from ort_strategy.ir.layout import channels_last
from ort_strategy.ops.backend import Emitter, Passes, Substitute
from ort_strategy.passes.lowering import runs_on_ort
from ort_strategy.runtime.ort import IS_TRAINING_BUILD
from ort_strategy.runtime.plan import Plan
from ort_strategy.runtime.providers import Provider

aten = torch.ops.aten

_NORMS = (aten.batch_norm.default, aten.group_norm.default, aten.instance_norm.default, aten.layer_norm.default)


@dataclass(frozen=True)
class OnnxBackend:
    """The CPU of an installation without native kernels."""

    provider: Provider
    device = torch.device("cpu")
    fuses = False
    holds_halves = False
    least_stage_bytes = 8 * 2**20
    reuses_sessions = True

    @property
    def substitutes(self) -> Mapping[Any, Substitute]:
        return {aten.dropout.default: dropout, **dict.fromkeys(_NORMS, norms.in_float32)}

    @property
    def symbolics(self) -> Mapping[Any, Any]:
        return gradient_kernels if IS_TRAINING_BUILD else {}

    @property
    def passes(self) -> Passes:
        return Passes()

    def memory_order(self, operands: Sequence[Layout]) -> tuple[int, ...] | None:
        return next((channels_last(len(x.shape)) for x in operands if x.has_channels_last), None)

    def check(self, node: Node, lowered: Sequence[Node], *, custom: bool) -> None:
        check_kernels(lowered, OnnxEmitter(self.device, self.provider))

    def calls_in_session(self, node: Node) -> bool:
        return False

    def emitter_for(self, node: Node) -> Emitter | None:
        return OnnxEmitter(self.device, self.provider) if runs_on_ort(node) else None

    def is_proven(self, plan: Plan) -> bool:
        return True
