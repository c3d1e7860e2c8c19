"""The transform and its state. Nothing here knows of models."""
