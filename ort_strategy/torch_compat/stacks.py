"""What only Python's stack knows, such as what a pass of autograd's engine was asked for."""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward

_GRAD, _BACKWARD = torch.autograd.grad.__code__, torch.autograd.backward.__code__


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From `frame`, or the caller's, outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def roots_of_backward(thread: int) -> list[Any]:
    """The nodes at which the outermost pass that `thread` waits for has begun. A GPU's nodes run on another thread."""
    frames = [
        frame for frame in stack(sys._current_frames().get(thread)) if frame.f_code is _engine_run_backward.__code__
    ]
    outputs = frames[-1].f_locals["t_outputs"] if frames else ()
    return [x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in outputs]


def inputs_of_grad() -> Sequence[Any]:
    """Those of the `torch.autograd.grad` that has started this pass on this thread, if one has."""
    frame = next((frame for frame in stack() if frame.f_code in (_GRAD, _BACKWARD)), None)
    if frame is None or frame.f_code is _BACKWARD:
        return ()
    inputs: Sequence[Any] = frame.f_locals.get("inputs_tuple") or frame.f_locals["inputs"]  # By torch's release.
    return inputs
