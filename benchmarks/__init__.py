"""Measures ONNX Runtime against eager PyTorch and Inductor. Run `python -m benchmarks --help`."""
