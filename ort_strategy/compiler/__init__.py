"""From a Python call to a plan: capture, rewrite, place and lower."""
