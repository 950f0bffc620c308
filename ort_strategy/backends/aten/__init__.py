"""The Aten node, by which a session on any device calls one of torch's operators. csrc/torch is its other half."""
