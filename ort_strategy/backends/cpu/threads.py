"""Decides whose threads a session works on.

Torch's OpenMP workers spin for milliseconds after each of its operators, and would take the cores from a second pool.
Kernels that run on those very workers need no hand-over, and find them awake.
"""

import ctypes
import functools
import os
from dataclasses import dataclass

from ort_strategy.backends.aten.calls import connect_to_torch
from ort_strategy.ir import NATIVE_DOMAIN
from ort_strategy.runtime.native import KernelLibrary
from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.runtime.providers import Prepared, Provider
from ort_strategy.torch_compat.private import TORCH_EXTENSION

# These keep ONNX Runtime's own pool busy for most of a run, so there the kernels join that pool instead.
_HEAVY = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}


@dataclass(frozen=True)
class KernelProvider(Provider):
    """The CPU provider with the native kernels."""

    kernels: KernelLibrary

    def prepare(self, model: bytes, threads: int) -> Prepared:
        """ONNX Runtime lends a kernel its threads, but does not say how many there are. So each node does."""
        import onnx

        parsed = onnx.ModelProto.FromString(model)
        operators = frozenset((node.domain, node.op_type) for node in parsed.graph.node)
        settings = {"threads": threads, "on_torch_threads": int(self._uses_torchs_threads(operators))}
        added = [onnx.helper.make_attribute(*setting) for setting in settings.items()]
        for node in (node for node in parsed.graph.node if node.domain == NATIVE_DOMAIN):
            own = [attribute for attribute in node.attribute if attribute.name not in settings]
            node.ClearField("attribute")
            node.attribute.extend([*own, *added])
        return Prepared(parsed.SerializeToString(), threads, operators)

    def configure(self, model: Prepared, options: onnxruntime.SessionOptions) -> None:
        super().configure(model, options)
        _loaded(self.kernels)
        options.register_custom_ops_library(str(self.kernels.path))
        if (NATIVE_DOMAIN, "Aten") in model.operators:
            connect_to_torch(self.kernels.path)
        if self._uses_torchs_threads(model.operators):
            # A pool for each session would grow with the model's depth, so its light stock operators go without.
            options.intra_op_num_threads = 1

    def _uses_torchs_threads(self, operators: frozenset[tuple[str, str]]) -> bool:
        stock = [(domain, name) for domain, name in operators if domain != NATIVE_DOMAIN]
        is_heavy = any(domain or name in _HEAVY for domain, name in stock)
        return len(stock) < len(operators) and not is_heavy and _lend_team(self.kernels)


@functools.cache
def _lend_team(kernels: KernelLibrary) -> bool:
    # A search from torch's library finds the OpenMP runtime that torch uses, of the several that may be loaded.
    theirs, ours = ctypes.CDLL(TORCH_EXTENSION), _loaded(kernels)
    if hasattr(theirs, "GOMP_parallel"):
        lend, start = ours.ort_strategy_lend_team, theirs.GOMP_parallel
    elif hasattr(theirs, "torch_parallel_for"):  # It serves any runtime, but has no more than torch's own threads.
        lend, start = ours.ort_strategy_lend_loop, theirs.torch_parallel_for
    else:
        return False
    lend(start)
    if hasattr(os, "register_at_fork"):
        # OpenMP would wait in a forked child for workers that only the parent has.
        os.register_at_fork(after_in_child=lambda: lend(None))
    return True


@functools.cache
def _loaded(kernels: KernelLibrary) -> ctypes.CDLL:
    """For good. A session unloads its libraries, but their scratch memory lasts as long as any thread that used it."""
    return ctypes.CDLL(str(kernels.path))
