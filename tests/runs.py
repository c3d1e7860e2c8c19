"""Engines and data that the Engine's tests and their child processes share."""

import jax.numpy as jnp
import optax
from helpers import count_tokens, predict, split, token_batch
from models import NnxNet

import jaxaccum


def masked_error(outputs, targets, mask):
    return (jnp.square(outputs - targets).sum(-1) * mask).sum() / mask.sum()


def token_engine(optimizer, model=predict, **options):
    batch_fn = lambda batch: (batch["x"], (batch["y"], batch["mask"]))
    return jaxaccum.Engine(
        model, optimizer, masked_error, batch_fn=batch_fn, weight_fn=count_tokens, **options
    )


def resumable_engine():
    """Has everything that a checkpoint must hold: statistics, streams, a scale and hooks."""
    scale = jaxaccum.DynamicLossScale(init_scale=8, growth_interval=2)
    tx = jaxaccum.GradientAccumulation(optax.adam(0.01), 3, loss_scale=scale)
    return token_engine(tx, NnxNet(), hooks=[jaxaccum.EMA(0.5)])


def shuffled(epoch):
    return split(token_batch(16, seed=epoch), 2)
