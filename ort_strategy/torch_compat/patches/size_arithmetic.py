"""Every traced tensor works out its strides, size and contiguity from the same few symbols. SymPy is slow at that."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import sympy
from torch.fx.experimental.sym_node import SymNode

from ort_strategy.torch_compat.names import Patch, optional
from ort_strategy.torch_compat.shapes import replacements_version

_ARITHMETIC = ("add", "sub", "mul", "mod", "int_floordiv", "sym_max", "sym_min")
_LOGIC = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")

_HOLDS_FOR = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}
"""For each comparison of `a` with `b`, the signs of `a - b` that make it true."""


@optional
def remembered_arithmetic() -> Patch:
    """Each answer is kept. An answer adds no guard: only branching on one does."""
    from torch._C import _get_dispatch_mode, _TorchDispatchModeKey

    thread, proxy = threading.get_ident(), _TorchDispatchModeKey.PROXY

    def key_of_pair(a: SymNode, b: SymNode) -> Any:
        """Floats and sizes that depend on data are left to torch. A result belongs to the tracer that recorded it."""
        if type(a._hint) in (int, bool) and type(b._hint) in (int, bool):
            return a._expr, a.constant, b._expr, b.constant, _get_dispatch_mode(proxy)
        return None

    def remembered(method: Callable[..., Any], key_of: Callable[..., Any]) -> Callable[..., Any]:
        answers: dict[Any, Any] = {}

        def recall(node: SymNode, *operands: Any) -> Any:
            shapes = node.shape_env
            if shapes is None or threading.get_ident() != thread or (key := key_of(node, *operands)) is None:
                return method(node, *operands)
            if (version := replacements_version(shapes)) is None:
                return method(node, *operands)
            key = key, shapes, version
            try:
                return answers[key]
            except KeyError:
                return answers.setdefault(key, method(node, *operands))

        return recall

    keys: dict[str, Callable[..., Any]] = dict.fromkeys(_ARITHMETIC + _LOGIC, key_of_pair)
    keys |= {"maybe_as_int": lambda node: node._expr, "wrap_int": lambda node, number: (type(number), number)}
    methods: dict[str, Any] = {name: remembered(getattr(SymNode, name), key) for name, key in keys.items()}
    return patch.multiple(SymNode, **methods)


@optional
def products_compared_by_bounds() -> Patch:
    """Most sizes and strides are products, and the lower bounds of their factors settle most comparisons of them.

    Those bounds are guarded, and only ever rise.
    """

    def comparison(method: Callable[..., SymNode], holds_for: set[int]) -> Callable[..., SymNode]:
        def compare(a: SymNode, b: SymNode) -> SymNode:
            outcomes = {sign in holds_for for sign in _possible_signs(a, b)}
            return a.wrap_bool(*outcomes) if len(outcomes) == 1 else method(a, b)

        return compare

    def greater(a: SymNode, b: SymNode, method: Callable[..., SymNode] = SymNode.sym_max) -> SymNode:
        signs = _possible_signs(a, b)
        return a if -1 not in signs else b if 1 not in signs else method(a, b)

    methods: dict[str, Any] = {name: comparison(getattr(SymNode, name), signs) for name, signs in _HOLDS_FOR.items()}
    return patch.multiple(SymNode, sym_max=greater, **methods)


def _possible_signs(a: SymNode, b: SymNode) -> set[int]:
    """Of `a - b`."""
    signs, shapes = {-1, 0, 1}, a.shape_env
    are_integers = type(a._hint) is int and type(b._hint) is int
    if shapes is not None and are_integers and (first := _as_product(a.expr)) and (second := _as_product(b.expr)):
        for sign, (number, factors), (other, others) in ((1, first, second), (-1, second, first)):
            if number < 0 or not others <= factors:
                continue
            least = {factor: shapes.bound_sympy(factor).lower for factor in factors}
            if all(x.is_Integer and x.p > 0 for x in least.values()):
                # Both are divided by the factors that they share.
                margin = number * math.prod(least[factor].p for factor in (factors - others).elements()) - other
                signs &= {sign} if margin > 0 else {sign, 0} if margin == 0 else signs
    return signs


@functools.lru_cache(maxsize=1024)
def _as_product(size: sympy.Expr) -> tuple[int, Counter[sympy.Expr]] | None:
    """A number, and the power of each factor that it is multiplied by."""
    number, factors = size.as_coeff_Mul()
    powers = {} if factors == 1 else factors.as_powers_dict()
    is_product = number.is_Integer and all(n.is_Integer and n.p > 0 for n in powers.values())
    return (int(number), Counter({factor: int(n) for factor, n in powers.items()})) if is_product else None
