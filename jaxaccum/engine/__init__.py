"""The Engine's micro-steps: models, freezing, hooks and the compiled programs."""
