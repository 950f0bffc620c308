"""The one CPU arena of all sessions. With one each, memory would grow with their number."""

import functools
import math
import weakref
from collections.abc import Iterable

import numpy
import torch

from ort_strategy.runtime.ort import onnxruntime
from ort_strategy.runtime.providers import CPU, FATAL_ONLY, trial_model

USE_SHARED_ARENA = "session.use_env_allocators", "1"

# Free blocks merge only within a region, so regions should be large. Their pages cost nothing until they are written,
# but the index of each takes a thirty-second of its size at once. So the first is small, and all a small model needs.
_SETTINGS = {
    "initial_chunk_size_bytes": 16 * 2**20,
    "initial_growth_chunk_size_bytes": 128 * 2**20,
    # By default a block may be up to twice what was asked for, and the rest of it serves nobody.
    "max_dead_bytes_per_chunk": 1,
}
# Under `ulimit -v` or `-d`, pages count before they are written, and a large region would leave torch none.
_UNDER_A_CAP = dict.fromkeys(["initial_growth_chunk_size_bytes", "max_power_of_two_extend_bytes"], 16 * 2**20)
_OUTSIZED = 4  # Times the size of each of the next so many calls.
_PATIENCE = 20


@functools.cache
def share_arena() -> None:
    """Register it, unless the user has registered one."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    settings = _SETTINGS | _UNDER_A_CAP if is_address_space_capped() else _SETTINGS
    try:
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(settings))
    except RuntimeError as error:
        if "already been registered" not in str(error):
            raise
    else:
        # The size for growth applies only after an attempt to shrink, which leaves the first region in place.
        shrink_arena()


def _is_shared() -> bool:
    return share_arena.cache_info().currsize > 0


def is_address_space_capped() -> bool:
    try:
        import resource
    except ImportError:  # Windows.
        return False
    return any(resource.getrlimit(x)[0] != resource.RLIM_INFINITY for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA))


def shrink_arena() -> None:
    """Give back each region that holds no value. Only a run can ask for that."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    (x,) = _trial_session().get_inputs()
    _trial_session().run(None, {x.name: numpy.zeros(x.shape, numpy.float32)}, options)


def give_memory_back(weights: Iterable[torch.Tensor]) -> None:
    """When training ends. The last gradients lie all over the arena, and move out first."""
    if _is_shared():
        for gradient in (weight.grad for weight in weights):
            if gradient is not None and gradient.layout is torch.strided and not gradient.untyped_storage().resizable():
                gradient.data = gradient.detach().clone()
        shrink_arena()


@functools.cache
def _trial_session() -> onnxruntime.InferenceSession:
    return plain_session(trial_model())


def plain_session(model: bytes) -> onnxruntime.InferenceSession:
    """On this arena, and on the caller's thread alone."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(*USE_SHARED_ARENA)
    return onnxruntime.InferenceSession(model, options, [CPU])


class _Peak:
    """Follows the sizes of calls, and shrinks the arena once an outsized one lies well behind."""

    def __init__(self) -> None:
        self._size, self._given_back, self._small_calls, self._patience = 0.0, math.inf, 0, _PATIENCE

    def note(self, size: float) -> None:
        if size * _OUTSIZED > self._given_back:  # It may be part of every step, and mapping pages again is slow.
            self._given_back, self._patience = math.inf, 2 * self._patience
        if size * _OUTSIZED > self._size:
            self._size, self._small_calls = max(size, self._size), 0
        elif self._small_calls < self._patience:
            self._small_calls += 1
        else:
            self._size, self._given_back, self._small_calls = size, self._size, 0
            _shrink_if_shared()


_peak_of_all_graphs = _Peak()


class Demand:
    """One graph's. The calls that follow its outsized one may be another graph's, as training follows evaluation."""

    def __init__(self) -> None:
        self._peak = _Peak()
        weakref.finalize(self, _shrink_if_shared).atexit = False

    def note(self, size: float) -> None:
        self._peak.note(size)
        _peak_of_all_graphs.note(size)


def _shrink_if_shared() -> None:
    if _is_shared():
        shrink_arena()
