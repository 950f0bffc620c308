"""Records a session as a CUDA graph and replays it, so that all its kernels cost the host one launch.

A graph works on fixed addresses. So inputs other than parameters are copied in, and results are copied out, which
leaves each call memory of its own as in eager. That pays only where the tensors are small.
"""

import threading
import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from ort_strategy.errors import ORTWarning
from ort_strategy.ir import Node, TorchKernel, values_in
from ort_strategy.runtime.plan import SessionCall
from ort_strategy.runtime.sizes import Bindings
from ort_strategy.torch_compat.private import foreach_copy_, foreach_mul

_MOST_COPIED_BYTES = 256 * 2**20  # By all the sessions of a plan.
_MOST_SHAPES = 16
_CALLS_BEFORE_RECORDING = 2  # Libraries choose their algorithms and load their kernels on the first.

_recording = threading.Lock()


def can_replay(nodes: Sequence[Node], device: torch.device) -> bool:
    """A replay repeats only what the GPU did: no work on the host, and no effect but drawing random numbers."""
    for node in nodes:
        op = node.op.op if isinstance(node.op, TorchKernel) else node.op
        has_effect = node.ordered and torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ())
        is_foreign = hasattr(op, "namespace") and op.namespace != "aten"
        types = [x.type for x in [*node.inputs, *values_in(node.outputs)]]
        if has_effect or is_foreign or any(x.device != device or not x.strided for x in types):
            return False
    return True


class GraphedSession:
    """A session that has a recording for each of its first few shapes."""

    def __init__(self, session: SessionCall, sessions_in_plan: int) -> None:
        self._session, self._most_copied_bytes = session, _MOST_COPIED_BYTES // sessions_in_plan
        self._calls: dict[Hashable, int] = {}
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, tensors: list[Tensor], bindings: Bindings) -> list[Tensor]:
        if torch.cuda.is_current_stream_capturing():
            return self._session(tensors, bindings)
        # Replays share their buffers, so only those of one thread on one stream may share a recording.
        key = (*bindings.values(), torch.cuda.current_stream().cuda_stream, threading.get_ident())
        if (recording := self._recordings.get(key)) and recording.fits(tensors):
            return recording.replay(tensors)
        if key in self._calls or len(self._calls) < _MOST_SHAPES:
            self._calls[key] = self._calls.get(key, 0) + 1
        if self._calls.get(key) != _CALLS_BEFORE_RECORDING:
            return self._session(tensors, bindings)
        inputs = list(tensors)
        results = self._session(tensors, bindings)
        if _suits_a_recording(inputs, results, self._most_copied_bytes):
            try:
                self._recordings[key] = _Recording(self._session, inputs, bindings)
            except RuntimeError as error:
                warnings.warn(f"A session cannot be a CUDA graph, and runs as usual: {error}", ORTWarning, stacklevel=1)
        return results


def _suits_a_recording(inputs: Sequence[Tensor | None], results: Sequence[Tensor | None], most_copied: int) -> bool:
    given, made = ([x for x in tensors if x is not None] for tensors in (inputs, results))
    if not all(x.is_cuda for x in given + made):
        return False
    dtypes = {(_address(x), x.dtype) for x in made if _address(x)}
    addresses = {address for address, _ in dtypes}
    copied = sum(x.nbytes for x in given + made if not isinstance(x, nn.Parameter))
    return len(dtypes) == len(addresses) and addresses.isdisjoint(map(_address, given)) and copied <= most_copied


class _Recording:
    def __init__(self, session: SessionCall, inputs: list[Tensor], bindings: Bindings) -> None:
        self._parameters = {i: x.data_ptr() for i, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
        copied = [i for i, x in enumerate(inputs) if x is not None and i not in self._parameters]
        with torch.inference_mode(False):
            buffers = {i: torch.empty_like(inputs[i]) for i in copied}
        self._inputs = [(group, [_signed(buffers[i]) for i in group]) for group in _by_dtype(buffers)]

        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()  # Recording resets the random state that queued replays have yet to read.
        with _recording, torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                results = session([buffers.get(i, x) for i, x in enumerate(inputs)], bindings)
            finally:
                self._graph.capture_end()

        # Results that share memory must go on doing so, so it is whole storages that are copied.
        keys = [None if x is None else (_address(x), x.dtype) for x in results]
        storages = {key: x.new_empty(0).set_(x.untyped_storage()) for key, x in zip(keys, results, strict=True) if key}
        groups = _by_dtype(storages)
        places = {key: place for place, key in enumerate(key for group in groups for key in group)}
        self._storages = [[_signed(storages[key]) for key in group] for group in groups]
        self._views = [
            key and (places[key], x.dtype, x.shape, x.stride(), x.storage_offset())
            for key, x in zip(keys, results, strict=True)
        ]

    def fits(self, tensors: list[Tensor]) -> bool:
        return all(tensors[i].data_ptr() == address for i, address in self._parameters.items())

    def replay(self, tensors: list[Tensor]) -> list[Tensor]:
        for positions, buffers in self._inputs:
            foreach_copy_(buffers, [_signed(tensors[i]) for i in positions])
        tensors.clear()
        self._graph.replay()
        # Times True is the one exact copy of any dtype that allocates its results in a single call.
        copies = [copy for storages in self._storages for copy in foreach_mul(storages, True)]
        return [view and _as(copies[view[0]], view[1]).as_strided(*view[2:]) for view in self._views]


def _signed(x: Tensor) -> Tensor:
    """The kernels that copy lists lack uint64, in which flash attention keeps its random state."""
    return _as(x, torch.int64) if x.dtype is torch.uint64 else x


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.view(dtype)


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _by_dtype(tensors: dict) -> list[list]:
    """The keys, in groups that one kernel can copy."""
    groups = defaultdict(list)
    for key, x in tensors.items():
        groups[x.dtype].append(key)
    return list(groups.values())
