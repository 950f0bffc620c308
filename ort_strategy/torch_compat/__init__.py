"""All that the package imports of torch's private API, and all that differs between supported releases.

An imported name is required, and `check.py` says which an untested release lacks. A name that may be missing is
looked up by a string, or imported inside an `optional` patch.
"""

import torch

from ort_strategy.support import is_tested_torch
from ort_strategy.torch_compat.check import check_private_api

if not is_tested_torch(torch.__version__):
    check_private_api()
