"""From a model and a data loader to a training run."""
