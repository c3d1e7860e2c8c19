"""The same kind of network, with BatchNorm and dropout, in three libraries."""

import equinox as eqx
import flax.linen as nn
import jax
from flax import nnx


class NnxNet(nnx.Module):
    def __init__(self, rate=0.5):
        rngs = nnx.Rngs(params=0, dropout=1)
        self.first = nnx.Linear(4, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.last = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jax.nn.gelu(self.norm(self.first(x)))))


class LinenNet(nn.Module):
    rate: float = 0.5

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(16)(x))
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(jax.nn.gelu(x)))


class EquinoxNet(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.MLP

    def __init__(self, rate=0.5):
        self.first = eqx.nn.Linear(4, 16, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(16, "batch", momentum=0.5, mode="batch")
        self.dropout = eqx.nn.Dropout(rate)
        self.last = eqx.nn.MLP(16, 2, 16, 0, key=jax.random.key(1))

    def __call__(self, x, state, *, key):
        x, state = self.norm(self.first(x), state)
        return self.last(self.dropout(jax.nn.gelu(x), key=key)), state
