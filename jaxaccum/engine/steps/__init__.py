"""The Engine's micro-steps, as pure functions and as compiled programs."""
