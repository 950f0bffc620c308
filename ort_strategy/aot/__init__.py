"""From an FX graph to one IR graph of forward and backward."""
