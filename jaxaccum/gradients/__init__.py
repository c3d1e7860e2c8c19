"""Transformations of a loss function."""
