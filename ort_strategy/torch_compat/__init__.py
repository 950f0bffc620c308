"""The parts of torch's private API that differ between supported releases. Only `compiler/capture` uses them.

A name that may be missing is looked up by a string. `capture/compatibility.py` requires every other name here.
"""
