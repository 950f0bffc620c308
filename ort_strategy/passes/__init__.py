"""From one graph to another, for every device. `compiler/pipeline.py` has their order."""
