"""All that the package imports of torch's private API, and all that differs between supported releases.

An imported name is required, and `check.py` says which are missing. A name that may be missing is looked up by a
string, or imported inside an `optional` patch.
"""

from ort_strategy.torch_compat.check import check_private_api

check_private_api()
