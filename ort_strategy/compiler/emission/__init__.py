"""Writes lowered nodes as an ONNX model."""

from ort_strategy.compiler.emission.model import Model, emit

__all__ = ["Model", "emit"]
