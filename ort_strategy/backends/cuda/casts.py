"""Spares autocast's casts their trips through memory."""

from dataclasses import replace

import torch

from ort_strategy.ir import Graph, Node, values_in
from ort_strategy.ir.layout import root_of
from ort_strategy.ops.registrations import user_symbolics
from ort_strategy.passes.halves import widens
from ort_strategy.torch_compat.operators import is_view

aten = torch.ops.aten


def widen_gradients_early(graph: Graph) -> None:
    """On a backward graph: the product or sum that is a float32 parameter's gradient is written in float32 at once.

    Eager rounds it to bfloat16 on the way. float16 keeps that step, since a gradient scaler watches for its overflow.
    """
    users, outputs = graph.users(), values_in(graph.outputs)
    stand_ins = {}
    for cast in filter(None, (root_of(output).node for output in outputs)):
        if not widens(cast, (torch.bfloat16,)):
            continue
        chain = [cast.args[0]]
        while chain[-1].node and is_view(chain[-1].op):
            chain.append(chain[-1].node.args[0])
        is_private = all(len(users[x]) == 1 and x not in outputs and len(x.node.outputs) == 1 for x in chain if x.node)
        if is_private and chain[0].type.dense and _write_in_float32(chain[-1].node):
            for value in chain:
                value.type = replace(value.type, dtype=torch.float32)
            stand_ins[cast.output] = chain[0]
    graph.reconnect(stand_ins)


def _write_in_float32(node: Node | None) -> bool:
    """Has `node` do so, and says whether it can."""
    if node is None or node.op in user_symbolics():
        return False
    if node.op is aten.mm.default:
        node.op, node.args = aten.mm.dtype, (*node.args, torch.float32)
    elif node.op is aten.sum.dim_IntList and node.args[0].type.dtype == torch.bfloat16:
        node.kwargs = {"dtype": torch.float32}
    else:
        return False
    return True
