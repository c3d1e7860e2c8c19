"""Trains the same model on the same rows in three ways, and measures each."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

import jaxaccum
from jaxaccum.demo import model, text
from jaxaccum.diagnostics.memory import compiled_bytes

HELD_OUT = 128


@dataclasses.dataclass(frozen=True)
class Config:
    updates: int = 160
    steps: int = 8
    microbatch_size: int = 4
    width: int = 128
    layers: int = 2
    length: int = 64
    precision: str = "float32"


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    loss: float
    distance: float
    seconds: float
    memory: int


class Trainer:
    """One way to train: a jitted step, which takes each batch in so many pieces."""

    def __init__(self, tx: Any, loss_fn: Callable[..., Any], params: Any, pieces: int) -> None:
        def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
            if isinstance(state, jaxaccum.AccumulationState):
                grads = jax.grad(lambda p: jaxaccum.scale_loss(loss_fn(p, batch), state))(params)
                updates, state = tx.update(grads, state, params, weight=model.count_tokens(batch))
            else:
                updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
            return optax.apply_updates(params, updates), state

        self.params = jax.tree.map(jnp.copy, params)
        self.state = tx.init(self.params)
        self.pieces = pieces
        accumulates = isinstance(self.state, jaxaccum.AccumulationState)
        self.step = jax.jit(jaxaccum.fuse(step) if accumulates else step, donate_argnums=(0, 1))
        self.seconds: list[float] = []

    def compile(self, batch: np.ndarray) -> int:
        """Compiles the step ahead of the clock, and returns the memory that it needs."""
        piece = np.split(batch, self.pieces)[0]
        return compiled_bytes(self.step.lower(self.params, self.state, piece).compile())

    def train(self, batch: np.ndarray) -> None:
        start = time.perf_counter()
        for piece in np.split(batch, self.pieces):
            self.params, self.state = self.step(self.params, self.state, piece)
        jax.block_until_ready(self.params)
        self.seconds.append(time.perf_counter() - start)


def compare(config: Config) -> tuple[float, list[Row]]:
    """The held-out loss before training, and a row for each way. The large batch is in float32."""
    held_out, rows = np.split(text.paragraphs(config.length), [HELD_OUT])
    params = model.new_params(width=config.width, layers=config.layers, length=config.length)
    loss_fn = model.loss_fn
    mixed = (
        loss_fn if config.precision == "float32" else jaxaccum.autocast(loss_fn, config.precision)
    )

    adamw = optax.adamw(optax.cosine_decay_schedule(3e-3, config.updates, 0.1))
    clipped = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    scale = jaxaccum.DynamicLossScale(init_scale=2**12) if config.precision == "float16" else None
    tx = jaxaccum.GradientAccumulation(adamw, config.steps, clip_norm=1.0, loss_scale=scale)
    multisteps = optax.MultiSteps(clipped, config.steps)
    trainers = {
        "large batch": Trainer(clipped, loss_fn, params, 1),
        "jaxaccum": Trainer(tx, mixed, params, config.steps),
        "optax.MultiSteps": Trainer(multisteps, mixed, params, config.steps),
    }

    rng = np.random.default_rng(0)
    batch_size = config.steps * config.microbatch_size
    example = rng.choice(rows, batch_size)
    memory = {name: trainer.compile(example) for name, trainer in trainers.items()}
    evaluate = jax.jit(loss_fn)
    with tqdm(range(config.updates), unit="update") as bar:
        for update in bar:
            batch = rng.choice(rows, batch_size)
            for trainer in trainers.values():  # In turn, so that each meets the same machine.
                trainer.train(batch)
            if update % 10 == 0:
                bar.set_postfix(loss=f"{evaluate(trainers['jaxaccum'].params, held_out):.3f}")

    reference = trainers["large batch"].params

    def distance(params: Any) -> jax.Array:
        return optax.tree.norm(optax.tree.sub(params, reference)) / optax.tree.norm(reference)

    return float(evaluate(params, held_out)), [
        Row(
            name,
            float(evaluate(trainer.params, held_out)),
            float(distance(trainer.params)),
            statistics.median(trainer.seconds),
            memory[name],
        )
        for name, trainer in trainers.items()
    ]
