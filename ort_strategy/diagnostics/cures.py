"""What to do about a graph break. Each works under every entry point."""

import re

from ort_strategy.source_files import is_installed

IN_FUNCTION = "A whole autograd.Function runs in torch for this one line. Rewrite the line, or use plain operators."
IN_LOOP = "The whole function runs in Python, since this is in a loop. Make the loop's body a function or a module."
_SKIPPED = "All under this call runs in torch. Remove torch.compiler.disable, or move the products out to the caller."
_ON_DATA = "Python needs a tensor's value here. Use torch.where or a mask, or do this outside the model."
_ON_SUBCLASS = "Pass plain tensors, as with x.as_subclass(torch.Tensor)."
OTHERWISE = "Move this line out of the code that does the arithmetic."

KEEPS_CODE_OUT = (IN_FUNCTION, IN_LOOP, _SKIPPED, _ON_SUBCLASS)
"""Other breaks only cut a graph in two."""

_BY_TITLE = {"subclass": _ON_SUBCLASS, "skip|disable": _SKIPPED, r"data.dependent|dynamic shape|item\(|_jump": _ON_DATA}


def for_graph_break(title: str) -> str:
    """`title` is the first line of Dynamo's message."""
    return next((cure for pattern, cure in _BY_TITLE.items() if re.search(pattern, title, re.IGNORECASE)), OTHERWISE)


def at(source: str, cure: str) -> str:
    """Users do not edit a library that they have installed."""
    return (
        f"That line is a library's, so look for a setting that avoids it. Otherwise: {cure}"
        if is_installed(source)
        else cure
    )
