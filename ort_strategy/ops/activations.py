"""Activation functions and their gradients."""

import math

import torch

from ort_strategy.ops.builder import Builder
from ort_strategy.ops.registry import built_in
from ort_strategy.ops.tensor import Scalar, Tensor

aten = torch.ops.aten

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@built_in(aten.relu)
def relu(g: Builder, x: Tensor) -> Tensor:
    return x.maximum(0)


@built_in(aten.threshold_backward.default)
def threshold_backward(g: Builder, grad: Tensor, x: Tensor, threshold: Scalar) -> Tensor:
    return g.where(x <= threshold, 0, grad)


@built_in(aten.hardtanh_backward.default)
def hardtanh_backward(g: Builder, grad: Tensor, x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    return g.where((x > low) & (x < high), grad, 0)


@built_in(aten.leaky_relu.default)
def leaky_relu(g: Builder, x: Tensor, slope: Scalar) -> Tensor:
    return g.where(x > 0, x, x * slope)


@built_in(aten.leaky_relu_backward.default)
def leaky_relu_backward(g: Builder, grad: Tensor, x: Tensor, slope: Scalar, is_result: bool) -> Tensor:
    return g.where(x > 0, grad, grad * slope)


@built_in(aten.elu.default)
def elu(g: Builder, x: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tensor:
    return g.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@built_in(aten.elu_backward.default)
def elu_backward(
    g: Builder, grad: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, x: Tensor
) -> Tensor:
    below = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return grad * g.where(x <= 0, below * input_scale, scale)


@built_in(aten.hardsigmoid.default)
def hardsigmoid(g: Builder, x: Tensor) -> Tensor:
    return (x + 3).maximum(0).minimum(6) / 6


@built_in(aten.hardswish.default)
def hardswish(g: Builder, x: Tensor) -> Tensor:
    return x * hardsigmoid(g, x)


@built_in(aten.hardswish_backward.default)
def hardswish_backward(g: Builder, grad: Tensor, x: Tensor) -> Tensor:
    return g.where(x <= -3, 0, g.where(x >= 3, grad, grad * (x / 3 + 0.5)))


@built_in(aten.softplus.default)
def softplus(g: Builder, x: Tensor, beta: Scalar, threshold: Scalar) -> Tensor:
    return g.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@built_in(aten.softplus_backward.default)
def softplus_backward(g: Builder, grad: Tensor, x: Tensor, beta: Scalar, threshold: Scalar) -> Tensor:
    return g.where(x * beta > threshold, grad, grad * (x * beta).sigmoid())


@built_in(aten.tanh_backward.default)
def tanh_backward(g: Builder, grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@built_in(aten.sigmoid_backward.default)
def sigmoid_backward(g: Builder, grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@built_in(aten.silu)
def silu(g: Builder, x: Tensor) -> Tensor:
    return x * x.sigmoid()


@built_in(aten.silu_backward.default)
def silu_backward(g: Builder, grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


def _gelu_sign(x: Tensor, approximate: str) -> Tensor:
    """The smooth step from -1 to 1 that gates `x`."""
    if approximate == "tanh":
        return (_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x))).tanh()
    return (x * math.sqrt(0.5)).erf()


@built_in(aten.gelu)
def gelu(g: Builder, x: Tensor, *, approximate: str) -> Tensor:
    return 0.5 * x * (1 + _gelu_sign(x, approximate))


@built_in(aten.gelu_backward.default)
def gelu_backward(g: Builder, grad: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    sign = _gelu_sign(x, approximate)
    if approximate == "tanh":
        density = (1 - sign * sign) * (0.5 * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        density = (-0.5 * (x * x)).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + sign) + x * density)


@built_in(aten._softmax)
def softmax(g: Builder, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = (x - x.max(dim)).exp()
    return powers * (1 / powers.sum(dim))


@built_in(aten._safe_softmax)
def safe_softmax(g: Builder, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = x.to(g.result.dtype)
    return g.where(x.max(dim).eq(-math.inf), 0, softmax(g, x, dim))


@built_in(aten._softmax_backward_data)
def softmax_backward(g: Builder, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return y * (grad - (grad * y).sum(dim))


@built_in(aten._log_softmax)
def log_softmax(g: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.max(dim)
    return shifted - shifted.exp().sum(dim).log()


@built_in(aten._log_softmax_backward_data)
def log_softmax_backward(g: Builder, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return grad - y.exp() * grad.sum(dim)
