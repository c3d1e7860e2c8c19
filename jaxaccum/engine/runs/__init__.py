"""A whole run: the loop, its history, evaluation, saving and interrupts."""
