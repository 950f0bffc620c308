"""What several back ends trace in place of an operator."""
