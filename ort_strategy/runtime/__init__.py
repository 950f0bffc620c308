"""Runs plans: ONNX Runtime sessions on torch's memory, and the torch steps between them."""
