"""Joins pairs of arithmetic instructions, which saves a trip to the cache and back.

A joint instruction rounds twice, as the pair does. So a value has the same bits in every kernel that computes it.
"""

from collections import Counter
from dataclasses import replace

from ort_strategy.passes.fusion.translation import Kernel, Term

# The outer instruction, which of its operands the inner one is, and the inner one.
_JOINT = {
    ("mul", 0, "mul"): "mul_mul",
    ("mul", 1, "mul"): "mul_mul",
    ("mul", 0, "add"): "add_mul",
    ("mul", 1, "add"): "add_mul",
    ("mul", 0, "sub"): "sub_mul",
    ("mul", 1, "sub"): "sub_mul",
    ("add", 0, "mul"): "mul_add",
    ("add", 1, "mul"): "mul_add",
    ("add", 0, "add"): "add_add",
    ("add", 1, "add"): "add_add",
    ("sub", 1, "mul"): "mul_rsub",
}


def combine(kernel: Kernel) -> Kernel:
    uses = Counter(operand for term in kernel.terms for operand in term.operands)
    joined: dict[Term, Term] = {}
    for term in kernel.terms:
        operands = tuple(joined[operand] for operand in term.operands)
        joined[term] = replace(term, operands=operands)
        for position, inner in enumerate(operands):
            if uses[term.operands[position]] == 1 and (name := _JOINT.get((term.name, position, inner.name))):
                joined[term] = Term(name, (*inner.operands, operands[1 - position]))
                del joined[term.operands[position]]
                break
    return replace(kernel, terms=list(joined.values()))
