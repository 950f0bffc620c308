"""Changes to ATen graphs that keep their results. `pipeline.py` lists them in order."""
