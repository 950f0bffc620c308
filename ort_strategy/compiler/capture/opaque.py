"""Keeping a framework's bookkeeping out of graphs."""

from types import FunctionType

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy


def keep_in_python(function: FunctionType) -> None:
    """End the graph where `function` is called, and trace nothing under it.

    This is `torch.compiler.disable` without the wrapper, so the function's owner need not be patched.
    """
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = f"{function.__qualname__} is bookkeeping"  # type: ignore[attr-defined]
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
