"""A run that is stopped at random points ends bit for bit as the run that was not stopped."""

import functools
import random
import signal
import zlib

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_identical, optional

import jaxaccum

pytestmark = pytest.mark.filterwarnings("error:The resumed run")
ROWS, SIZE, EPOCHS = 20, 2, 4


class Trap:
    """Stops the run at so many rows from now. Every loader reads its rows through it."""

    left, stop = None, None

    def __call__(self, row):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.left = None
                self.stop()
        return np.int64(row)


def fail():
    raise OSError("The connection was lost.")


TRAP = Trap()
STOPS = [fail, functools.partial(signal.raise_signal, signal.SIGINT)]


def batches(order):
    return (np.array(list(map(TRAP, rows))) for rows in np.reshape(order, (-1, SIZE)))


class Source:
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return TRAP(row)


class Ordered:
    def __iter__(self):
        return batches(range(ROWS))


class SeededOnce:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return batches(self.rng.permutation(ROWS))


class InPlace:
    def __init__(self):
        self.order, self.rng = list(range(ROWS)), random.Random(0)

    def __iter__(self):
        self.rng.shuffle(self.order)
        return batches(self.order)


class SplittingItsKey:
    def __init__(self):
        self.key = jax.random.key(0)

    def __iter__(self):
        yield from batches(np.asarray(jax.random.permutation(self.key, ROWS)))
        self.key = jax.random.split(self.key)[0]


class FromGlobalGenerator:
    def __iter__(self):
        return batches(np.random.permutation(ROWS))


class Told:
    def set_epoch(self, epoch):
        self.seed = epoch

    def __iter__(self):
        return batches(np.random.default_rng(self.seed).permutation(ROWS))


def with_a_generator_in_its_closure():
    rng = np.random.default_rng(0)
    return lambda epoch: batches(rng.permutation(ROWS))


def from_grain():
    rows = grain.MapDataset.source(Source()).shuffle(seed=0).batch(SIZE)
    return rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def from_torch(library="torch.utils.data", kind="DataLoader", seeded=True):
    generator = optional("torch").Generator().manual_seed(0) if seeded else None
    return getattr(optional(library), kind)(Source(), SIZE, shuffle=True, generator=generator)


def with_a_distributed_sampler():
    data = optional("torch.utils.data")
    return data.DataLoader(Source(), SIZE, sampler=data.DistributedSampler(Source(), 1, 0))


def from_datasets():
    rows = optional("datasets").Dataset.from_dict({"row": range(ROWS)}).to_iterable_dataset(4)
    return rows.shuffle(seed=0, buffer_size=5).map(lambda x: {"row": TRAP(x["row"])}).batch(SIZE)


# For each kind, how to make it, and whether the stopped run's own object can be used again.
LOADERS = {
    "seeded once": (SeededOnce, True),
    "in order": (Ordered, True),
    "function": (lambda: lambda e: batches(np.random.default_rng(e).permutation(ROWS)), True),
    "function with a generator": (with_a_generator_in_its_closure, True),
    "windows": (lambda: jaxaccum.windows(SeededOnce(), 3), True),
    "iterator": (lambda: batches(np.tile(range(ROWS), EPOCHS)), False),
    "in place": (InPlace, False),
    "key": (SplittingItsKey, False),
    "global generator": (FromGlobalGenerator, True),
    "set_epoch": (Told, True),
    "grain": (from_grain, True),
    "torch": (from_torch, True),
    "torch, unseeded": (functools.partial(from_torch, seeded=False), True),
    "torch sampler": (with_a_distributed_sampler, True),
    "torchdata": (lambda: from_torch("torchdata.stateful_dataloader", "StatefulDataLoader"), True),
    "torchdata, unseeded": (
        lambda: from_torch("torchdata.stateful_dataloader", "StatefulDataLoader", seeded=False),
        True,
    ),
    "datasets": (from_datasets, True),
}


@functools.cache
def engine():
    """Its model's state is a hash of all rows in their order."""

    def model(w, rows, *, state, key):
        for row in rows:
            state = state * 31 + row.astype(jnp.uint32)
        return jnp.sin(w * rows + jax.random.normal(key)), state

    scale = jaxaccum.DynamicLossScale(init_scale=8, growth_interval=2)
    return jaxaccum.Engine(
        model,
        jaxaccum.GradientAccumulation(optax.adam(0.1), 3, loss_scale=scale),
        jnp.mean,
        batch_fn=lambda batch: (batch["row"] if isinstance(batch, dict) else batch, None),
        hooks=[jaxaccum.EMA(0.5)],
    )


def seed_globally(kind, seed):
    np.random.seed(seed)
    if "torch" in kind:
        optional("torch").manual_seed(seed)


def check(kind, seed, folder):
    rng, (make, is_reusable) = (
        np.random.default_rng([seed, zlib.crc32(kind.encode())]),
        LOADERS[kind],
    )
    new_state = lambda: engine().init(1.0, model_state=jnp.uint32(0))
    options = {
        "epochs": 1 if kind == "iterator" else EPOCHS,
        "remainder": "flush"
        if kind == "windows"
        else rng.choice(["flush", "drop", "carry"]).item(),
        "eval_loader": [np.arange(SIZE)],
        "eval_every": rng.choice([None, 3]),
        "checkpoint_every": 5,
        "progress": False,
    }
    seed_globally(kind, 0)
    TRAP.left = None
    expected = engine().fit(new_state(), make(), **options)

    seed_globally(kind, 0)
    state, loader, stops, done = new_state(), make(), 0, 0
    while True:
        # Further and further, so that the trap is past what resuming may have to read again.
        done += rng.integers(5, 30)
        TRAP.left, TRAP.stop = (
            (rng.integers(SIZE, ROWS) + done) if stops < 3 else None,
            rng.choice(STOPS),
        )
        try:
            state, history = engine().fit(state, loader, checkpoint_dir=folder, **options)
            break
        except (OSError, KeyboardInterrupt) as error:
            stops += 1
            state = error.state if rng.random() < 0.5 else new_state()
        if not is_reusable or rng.random() < 0.5:  # As in a new process.
            loader = make()
            seed_globally(kind, stops)
    assert stops
    assert_identical(state, expected[0])
    np.testing.assert_equal(history, expected[1])


@pytest.mark.parametrize("kind", LOADERS)
def test_each_kind_of_loader(kind, tmp_path):
    check(kind, 0, tmp_path)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow
@pytest.mark.further
def test_at_other_points(kind, seed, tmp_path):
    check(kind, seed, tmp_path)
