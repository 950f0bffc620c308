"""Dynamo's reasons for a new export or a graph break, in the user's terms."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from traceback import FrameSummary
from typing import Any

from ort_strategy.diagnostics import cures
from ort_strategy.diagnostics.statistics import Remark
from ort_strategy.dynamo.aliasing import SHARED_OBJECTS
from ort_strategy.dynamo.assumptions import GLOBAL_HOOKS, METHOD_REPLACED
from ort_strategy.dynamo.guards import GLOBAL_SETTING, REGISTRATION
from ort_strategy.source_files import is_library
from ort_strategy.torch_compat.modules import owner_of
from ort_strategy.torch_compat.private import CacheEntry, get_guard_fail_reason_helper

_PATH = re.compile(r"\b(?!_)[A-Za-z_]\w*(?:\.\w+\b(?!\()|\[[^\[\]]*\])*(?![\w(])")
_TENSOR = re.compile(r"tensor '(.+?)' (\w+ mismatch.*|dispatch key set mismatch)")


@dataclass(frozen=True)
class Cause:
    """Why a graph is exported.

    Attributes:
        text: The explanation for the report.
        subject: The attribute or input that changed, if one did.
        stack: Where it was read, if that is known.
        of_tensor: Whether the subject is a tensor's size, type or layout, and not a Python value.
        hooked: The path to a module, if the subject is its hooks.
    """

    text: str
    subject: str = ""
    stack: Sequence[FrameSummary] = ()
    of_tensor: bool = False
    hooked: str = ""

    @property
    def source(self) -> str:
        return _place(self.stack[-1]) if self.stack else ""

    @property
    def is_inner_size(self) -> bool:
        """Whether what changed is a size after a tensor's first two."""
        return re.search(r"size mismatch at index [2-9]", self.text) is not None


FIRST_CALL = Cause("first call")
GRAD_MODE = {True: Cause("first call with gradients"), False: Cause("first call without gradients")}


def why_unfit(entry: CacheEntry, frame_locals: Mapping[str, Any]) -> Cause:
    """Why the graph of `entry` does not fit a frame."""
    scope = dict(frame_locals)
    failure = get_guard_fail_reason_helper(entry.guard_manager, scope, entry.compile_id, entry.backend)
    return explain(failure, scope, entry.guard_manager.check_verbose(scope).user_stack or ())


def explain(failure: str, frame_locals: Mapping[str, Any], stack: Sequence[FrameSummary] = ()) -> Cause:
    """Reword a guard's failure, such as `0/1: self._modules['head'].scale == 1.0  # comment`."""
    check = failure.split(": ", 1)[-1].splitlines()[0].split("  #")[0].split(" (HINT")[0].strip()
    if check in (REGISTRATION, GLOBAL_SETTING, GLOBAL_HOOKS, METHOD_REPLACED) or check.endswith(SHARED_OBJECTS):
        return Cause(check)
    check = _in_users_names(check, frame_locals)
    if match := re.fullmatch(r"(.+) is (not )?None", check):
        return Cause(f"{match[1]} is {'now' if match[2] else 'no longer'} None", match[1], stack)
    if match := _TENSOR.match(check):
        if match[2].startswith("requires_grad"):
            return Cause(f"{match[1]}.requires_grad changed", f"{match[1]}.requires_grad", stack, of_tensor=True)
        return Cause(f"{match[1]}: {match[2]}", match[1], stack, of_tensor=True)
    subject = max(_PATH.findall(re.sub(r"(?<=[=,] )'[^']*'", "", check)), key=len, default=check)
    if hooks := re.fullmatch(r"(.*)\._\w*(forward|backward)\w*_hooks\w*", subject):
        return Cause(f"the hooks of {hooks[1]} changed", subject, stack, hooked=hooks[1])
    if re.search(r"\.(size|stride|storage_offset|max)\(\)", check):
        return Cause(f"{check.replace('.item()', '')} no longer holds", subject, stack, of_tensor=True)
    return Cause(f"{subject} changed", subject, stack)


def _in_users_names(check: str, frame_locals: Mapping[str, Any]) -> str:
    check = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", check)
    check = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", check)
    check = re.sub(r"\._compiled_call_impl\.module\b", "", check)
    check = re.sub(r"\b(?:kwargs|G)\['([^']+)'\]", r"\1", check)
    check = re.sub(r"\b___stack\d+\b", "result_before_the_graph_break", check)
    owner = owner_of(frame_locals)
    code = getattr(inspect.unwrap(type(owner).forward), "__code__", None) if owner is not None else None
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return re.sub(r"\bargs\[(\d+)\]", lambda arg: names[int(arg[1])] if int(arg[1]) < len(names) else arg[0], check)


def graph_break(message: str, stack: Sequence[FrameSummary]) -> Remark:
    """Reduce Dynamo's page about a graph break to one line."""
    given = re.search(r"\(reason: (.+)\)|Message: (.+)", message)
    explanation = re.search(r"Explanation: (.+?)(?:\. |\.?$)", message, re.MULTILINE)
    title = message.strip().partition("\n")[0]
    if given and (given[1] or given[2]) != "None":
        reason = given[1] or given[2]
    elif explanation and "skip" in title:  # "Attempted to call function marked as skipped" does not say which.
        reason = explanation[1]
    else:
        reason = title
    reason = "Data-dependent branching" if reason.startswith("generic_jump") else reason
    if skipped := re.search(r"marked that the function (`.+?`)", reason):
        reason = f"Dynamo does not trace {skipped[1]}"
    if any(frame.filename.endswith("autograd_function.py") for frame in stack):
        return Remark(reason, users_line(stack), cures.IN_FUNCTION)
    return Remark(reason, users_line(stack), cures.for_graph_break(title))


def failure_to_trace(failure: Exception) -> Remark:
    in_loop = getattr(failure, "gb_type", "") == "graph break in loop"
    cause = (failure.__cause__ if in_loop else None) or failure
    remark = graph_break(str(cause), getattr(cause, "real_stack", None) or ())
    return replace(remark, cure=cures.IN_LOOP) if in_loop else remark


def users_line(stack: Sequence[FrameSummary]) -> str:
    """The innermost place of a stack that is neither torch's nor ours."""
    own = [frame for frame in stack if not is_library(frame.filename)]
    return _place(own[-1]) if own else ""


def _place(frame: FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}"
