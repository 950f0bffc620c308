"""From a Python call to an ATen graph. Only this package and `torch_compat` use the private API of torch."""

from ort_strategy.compiler.capture.compatibility import check_private_api

check_private_api()
