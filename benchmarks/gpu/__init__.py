"""Whole training steps on a GPU, under bfloat16 autocast."""
