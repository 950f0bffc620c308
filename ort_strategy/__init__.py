"""Train PyTorch models on ONNX Runtime."""

# `import torch` loads this file for the entry point, so it imports nothing until a name is asked for.
