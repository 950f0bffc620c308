"""An NVIDIA GPU. ONNX Runtime orders a graph's nodes and frees its values, and the kernels are torch's or generated."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ort_strategy.backends.cuda import casts, images, loss, products, rows
from ort_strategy.backends.cuda.dropout import dropout
from ort_strategy.backends.cuda.emission import ProviderEmitter
from ort_strategy.backends.cuda.gpu import Gpu
from ort_strategy.backends.cuda.provider import PluginProvider
from ort_strategy.backends.cuda.symbolics import cuda
from ort_strategy.backends.cuda.unfused import IN_TORCH, use_torch_kernels
from ort_strategy.backends.onnx.cuda_provider import CudaProvider
from ort_strategy.backends.onnx.emission import OnnxEmitter
from ort_strategy.backends.onnx.placement import check_kernels
from ort_strategy.backends.substitutes.cross_entropy import cross_entropy
from ort_strategy.errors import ORTWarning, UnsupportedDevice
from ort_strategy.ir import SOURCES, VIEWS, Layout, Node, OnnxOp, Prim, TorchKernel
from ort_strategy.ir.layout import channels_last
from ort_strategy.ir.usual_sizes import usual
from ort_strategy.ops import KeptInTorch
from ort_strategy.ops.backend import Emitter, Passes, Substitute
from ort_strategy.passes.duplicates import merge_duplicates
from ort_strategy.passes.fusion.rows import is_fusible
from ort_strategy.passes.halves import save_halves
from ort_strategy.runtime.plan import Plan
from ort_strategy.runtime.providers import Provider

__all__ = ["CudaBackend", "Gpu", "PluginProvider", "loss", "products"]

aten = torch.ops.aten

_MOST_CONCATENATED = 32  # Each is an argument of the kernel.


@dataclass(frozen=True)
class CudaBackend:
    gpu: Gpu
    stock: Provider
    """For the stock operators of users' symbolics."""
    fuses: bool
    holds_halves = True
    least_stage_bytes = 24 * 2**20  # About one of DDP's buckets.
    reuses_sessions = False

    @classmethod
    def of(cls, device: torch.device) -> "CudaBackend":
        """Raises `UnsupportedDevice`."""
        if torch.version.hip:
            raise UnsupportedDevice(
                "ort-strategy has no provider for ROCm tensors. Train with plain PyTorch on this GPU"
            )
        return cls.on(Gpu.of(device), CudaProvider.as_torch_is_set(device.index))

    @classmethod
    def on(cls, gpu: Gpu, stock: Provider) -> "CudaBackend":
        if obstacle := PluginProvider().obstacle():
            raise UnsupportedDevice(obstacle)
        if obstacle := gpu.obstacle_to_kernels():
            _warn_once_of_unfused(obstacle)
        return cls(gpu, stock, fuses=obstacle is None)

    @property
    def device(self) -> torch.device:
        return self.gpu.device

    @property
    def substitutes(self) -> Mapping[Any, Substitute]:
        return {aten.cross_entropy_loss.default: cross_entropy, aten.dropout.default: dropout}

    @property
    def symbolics(self) -> Mapping[Any, Any]:
        return cuda

    @property
    def passes(self) -> Passes:
        if not self.fuses:
            return Passes(joint=[merge_duplicates], lowered=[use_torch_kernels])
        return Passes(
            joint=[merge_duplicates, save_halves],
            partitioned=[images.save_images],
            # cuBLAS has such products from Ampere on.
            backward=[casts.widen_gradients_early] if self.gpu.architecture >= 80 else [],
            lowered=[use_torch_kernels, rows.unroll_short_sums, rows.fuse_rows],
            whole=[rows.batch_weight_kernels],
        )

    def memory_order(self, operands: Sequence[Layout]) -> tuple[int, ...] | None:
        """That of an image with its channels last, or of the first whole operand if its rows are its last dimension."""
        wholes = [x for x in operands if all(stride != 0 for _, stride in x.runs())]
        if any(len(x.shape) > 3 and x.has_channels_last for x in wholes):
            return channels_last(len(wholes[0].shape))
        whole = next((x for x in wholes if x.runs()), None)
        if whole is None or len(whole.shape) < 3 or whole.strides[-1] != 1:
            return None
        dims = [dim for dim, size in enumerate(whole.shape[:-1]) if size != 1]
        places = dict(zip(dims, sorted(dims, key=lambda dim: -usual(whole.strides[dim])), strict=True))
        order = tuple(places.get(dim, dim) for dim in range(len(whole.shape)))
        return None if list(order) == sorted(order) else order

    def check(self, node: Node, lowered: Sequence[Node], *, custom: bool) -> None:
        others = [each for each in lowered if not self._takes(each)]
        if others and not custom:
            raise KeptInTorch("generated kernels compute in float32 and move no data by index, so it has torch's")
        check_kernels(others, OnnxEmitter(self.device, self.stock))

    def calls_in_session(self, node: Node) -> bool:
        return False  # The provider takes a torch node as it is.

    def emitter_for(self, node: Node) -> Emitter | None:
        if isinstance(node.op, Prim | OnnxOp) and node.op != rows.LAUNCH:
            return OnnxEmitter(self.device, self.stock)
        # The sizes of a session are fixed when it starts, and that is also when lazy negations are resolved.
        return None if node.binds or node.op is aten._neg_view.default else ProviderEmitter(self.gpu)

    def is_proven(self, plan: Plan) -> bool:
        return False  # Neither provider has been tested on hardware.

    def _takes(self, node: Node) -> bool:
        if node.op is Prim.CONCAT and len(node.args) > _MOST_CONCATENATED:
            return False
        is_free = node.op in VIEWS or node.op in SOURCES
        return is_free or isinstance(node.op, TorchKernel) or node.op in IN_TORCH or (self.fuses and is_fusible(node))


@functools.cache
def _warn_once_of_unfused(obstacle: str) -> None:
    warnings.warn(obstacle, ORTWarning, stacklevel=1)
