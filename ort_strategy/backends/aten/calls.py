"""The calls that a session leaves to Python: those that torch's C interface cannot express, and those that fail."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ort_strategy.diagnostics.profiling import shown_in_samples
from ort_strategy.errors import UnsupportedError
from ort_strategy.ir import map_arguments
from ort_strategy.runtime.plan import SessionCall, Slot
from ort_strategy.runtime.script import flatten
from ort_strategy.runtime.sizes import Bindings, evaluate
from ort_strategy.support import TORCH_CURE
from ort_strategy.torch_compat.private import TORCH_EXTENSION

Operands = list[torch.Tensor | None]

# In place of the number of a call: swap the operands for the tensors that the session was called with.
EXCHANGE = -1


@dataclass(frozen=True)
class TorchCall:
    """Each `Slot` among the arguments is the position of an operand."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    copies_operands: bool = False
    """For an operator that might keep a tensor whose memory is only lent."""

    def __call__(self, operands: Operands, bindings: Bindings) -> Operands:
        if self.copies_operands:
            operands = [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in operands]

        def resolve(leaf: Any) -> Any:
            return operands[leaf.index] if isinstance(leaf, Slot) else evaluate(leaf, bindings)

        results = shown_in_samples(self.op)(*map_arguments(resolve, self.args), **map_arguments(resolve, self.kwargs))
        return [x if isinstance(x, torch.Tensor) else None for x in flatten(results)]


@dataclass(slots=True)
class _Run:
    calls: Sequence[TorchCall]
    tensors: list[Any]
    """The session's arguments until it takes them, and in the end its results."""
    bindings: Bindings
    error: BaseException | None = None


class _Thread(threading.local):
    run: _Run | None = None


_thread = _Thread()


def serving(
    calls: Sequence[TorchCall], session: SessionCall, tensors: list[torch.Tensor], bindings: Bindings
) -> list[torch.Tensor]:
    """Run `session`, and make the `calls` that its nodes ask for. The error of one is raised as it is."""
    outer = _thread.run
    run = _thread.run = _Run(calls, tensors, bindings)
    try:
        return session(tensors, bindings)
    except RuntimeError:
        if run.error is None:
            raise
    finally:
        _thread.run = outer
    try:
        raise run.error
    finally:
        run.error = None  # Its traceback leads here, and a cycle would keep every activation alive.


def _call(number: int, operands: Operands) -> Operands | None:
    """Gives None for a failure, since no exception may pass through the session."""
    run = _thread.run
    assert run is not None
    try:
        if number != EXCHANGE:
            return run.calls[number](operands, run.bindings)
        # The session takes its arguments for an empty list, and gives its results for one.
        given, run.tensors[:] = run.tensors[:], operands
        return given
    except BaseException as error:
        run.error = error
        return None


_library = torch.library.Library("ort_strategy", "FRAGMENT")
_library.define("call(int number, Tensor?[] operands) -> Tensor?[]?")
_library.impl("call", _call, "CompositeExplicitAutograd")
# It only carries tensors across. Autograd, dispatch modes and lazy signs concern the operators that it calls.
for _key in ("Autograd", "Python", "PythonTLSSnapshot", "Conjugate", "Negative", "ZeroTensor"):
    _library.impl("call", torch.library.fallthrough_kernel, _key)


@functools.cache
def connect_to_torch(library: Path) -> None:
    """Have a library of operators find torch's C interface. Raises `UnsupportedError` if it cannot."""
    connect: Callable[[bytes], bytes | None] = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(
        ("ort_strategy_connect_torch", ctypes.CDLL(str(library)))
    )
    if missing := connect(TORCH_EXTENSION.encode()):
        raise UnsupportedError(f"torch {torch.__version__} lacks {missing.decode()}. {TORCH_CURE}")
