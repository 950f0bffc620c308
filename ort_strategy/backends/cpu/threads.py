"""Decides whose threads a session works on.

Torch's OpenMP workers spin for milliseconds after each of its operators, and would take the cores from a second pool.
Kernels that run on those very workers need no hand-over, and find them awake.
"""

import ctypes
import functools
import os
from dataclasses import dataclass

import onnx

from ort_strategy.backends.aten.calls import connect_to_torch
from ort_strategy.ir import NATIVE_DOMAIN
from ort_strategy.runtime.native import KernelLibrary
from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.runtime.providers import Provider
from ort_strategy.torch_compat.private import TORCH_EXTENSION

# These keep ONNX Runtime's own pool busy for most of a run, so there the kernels join that pool instead.
_HEAVY = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}


@dataclass(frozen=True)
class KernelProvider(Provider):
    """The CPU provider with the native kernels."""

    kernels: KernelLibrary

    def configure(self, model: onnx.ModelProto, options: onnxruntime.SessionOptions, threads: int) -> None:
        super().configure(model, options, threads)
        _loaded(self.kernels)
        options.register_custom_ops_library(str(self.kernels.path))
        if any(node.op_type == "Aten" for node in model.graph.node):
            connect_to_torch(self.kernels.path)
        _share_out(threads, model, options, self.kernels)


def _share_out(
    threads: int, model: onnx.ModelProto, options: onnxruntime.SessionOptions, kernels: KernelLibrary
) -> None:
    native = [node for node in model.graph.node if node.domain == NATIVE_DOMAIN]
    stock = [node for node in model.graph.node if node.domain != NATIVE_DOMAIN]
    is_heavy = any(node.domain or node.op_type in _HEAVY for node in stock)
    on_torch_threads = bool(native and not is_heavy and _lend_team(kernels))

    # A pool for each session would grow with the model's depth, so its light stock operators go without.
    options.intra_op_num_threads = 1 if on_torch_threads else threads
    # ONNX Runtime lends a kernel its threads, but does not say how many there are.
    settings = {"threads": threads, "on_torch_threads": int(on_torch_threads)}
    for node in native:
        node.attribute.extend(onnx.helper.make_attribute(*setting) for setting in settings.items())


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
