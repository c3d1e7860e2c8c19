"""Computations that are written by hand in blocks along two axes, with their own derivatives."""
