"""From a Python call to an ATen graph. Only this package uses the private API of torch."""
