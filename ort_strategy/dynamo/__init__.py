"""From a Python call to an FX graph, which goes to `compiler`."""
