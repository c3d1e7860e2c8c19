"""A small transformer trained three ways: `python -m jaxaccum.demo`."""
