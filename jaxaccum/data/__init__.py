"""Batches, windows, padding, and the position in a loader."""
