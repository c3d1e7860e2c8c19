"""Passes over a traced function: `autocast`, adding in place, and `fuse`."""
