"""Which frames run in Python, for how long, and whether those that they call do too."""

import types
from pathlib import Path

import torch
from torch import nn

from ort_strategy.dynamo import skip_rules
from ort_strategy.dynamo.stateful import StatefulFunctions
from ort_strategy.source_files import OUR_FOLDER, folder_of
from ort_strategy.torch_compat.graph_cache import HAS_SCOPES
from ort_strategy.torch_compat.private import (
    TORCH_DYNAMO_RESUME_IN_PREFIX,
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    convert_frame,
    trace_rules,
)

_ALL_IN_PYTHON = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
_NEVER = ConvertFrameReturn()
# Without scopes, the verdict would also bind `torch.compile`, so it is given anew on each call.
_NEVER_NOR_BELOW = ConvertFrameReturn(_ALL_IN_PYTHON, apply_to_code=HAS_SCOPES)
NOT_NOW = ConvertFrameReturn(apply_to_code=False)
NOT_NOW_NOR_BELOW = ConvertFrameReturn(_ALL_IN_PYTHON, apply_to_code=False)

_LAYERS = folder_of(nn.modules.__file__)
# A constructor's module cannot be looked into yet, and a tensor subclass would get a graph for each operator.
_NEVER_CONVERTED = ("__init__", "__setstate__", "__torch_function__")
_AUTOGRAD = (torch.autograd.function.__file__, torch.autograd.graph.__file__)


def verdict_for(code: types.CodeType, caller: types.CodeType, stateful: StatefulFunctions) -> ConvertFrameReturn | None:
    """For a frame inside a call that runs in Python. None if it is worth a try."""
    if code.co_filename.startswith(OUR_FOLDER) or _is_generate(code) or code.co_name in _NEVER_CONVERTED:
        return _NEVER_NOR_BELOW
    if code in stateful or skip_rules.is_bookkeeping(code):
        return NOT_NOW_NOR_BELOW
    if (trace_rules.check(code) and not _is_layer(code)) or convert_frame.is_generator(code):
        return _NEVER
    # What autograd calls is a Function that could not be traced, a backward, or a hook.
    if caller.co_filename in _AUTOGRAD:
        return _NEVER_NOR_BELOW
    # It may want the gradient of any of its values.
    return NOT_NOW if {"autograd", "grad"}.issubset(code.co_names) else None


def _is_layer(code: types.CodeType) -> bool:
    """Whether this is the `forward` of one of torch's layers. Dynamo would skip it, when its hooks run in Python."""
    if code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX):  # A recurrent layer first reads a packed batch's size.
        return code.co_filename == nn.modules.rnn.__file__
    return code.co_name == "forward" and code.co_filename.startswith(_LAYERS)


def _is_generate(code: types.CodeType) -> bool:
    """Whether this is the decoding loop of transformers, which would be captured token by token."""
    return code.co_name == "generate" and "transformers" in Path(code.co_filename).parts
