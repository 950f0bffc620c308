"""Python floats as inputs of a graph."""

import torch
from torch import fx

from ort_strategy.torch_compat.names import first_of
from ort_strategy.torch_compat.private import IS_BEFORE_2_13

aten = torch.ops.aten

# Before 2.13, the pass makes a constant of a float that is only used in expressions, such as `1 - alpha`.
# No name shows that, so the version has to.
_OVERLOOKS_EXPRESSIONS = IS_BEFORE_2_13


def tensorify_floats(module: fx.GraphModule) -> None:
    """Compute with tensors in place of symbolic floats, or have Dynamo start again with those as constants."""
    from torch._functorch._aot_autograd.graph_compile import _apply_tensorify_python_scalars

    if _OVERLOOKS_EXPRESSIONS:
        _use_floats_directly(module.graph)
    _apply_tensorify_python_scalars(module)


def _use_floats_directly(graph: fx.Graph) -> None:
    """Give each float of an expression that the pass can rewrite a use of its own. The pass removes it as dead code."""
    from torch.fx.passes import _tensorify_python_scalars

    rewritable = first_of(_tensorify_python_scalars, "SUPPORTED_OPS", default=())
    operands = [x.meta.get("val") for node in graph.nodes if node.target in rewritable for x in node.all_input_nodes]
    expressions = [x.node.expr for x in operands if isinstance(x, torch.SymFloat) and not x.node.expr.is_Symbol]
    symbols = {symbol for expression in expressions for symbol in expression.free_symbols}
    for item in graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
        if isinstance(number := item.meta.get("val"), torch.SymFloat) and number.node.expr in symbols:
            (tensor,) = item.all_input_nodes
            with graph.inserting_after(item):
                graph.call_function(aten.mul.Tensor, (tensor, item)).meta["val"] = tensor.meta["val"]
