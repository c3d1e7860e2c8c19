import array
import collections
import dataclasses
import threading
import weakref

import grain
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import apply, optional

import jaxaccum
from jaxaccum import windows

LOADERS = {
    "list": lambda: list(range(10)),
    "grain": lambda: grain.MapDataset.range(10),
    "grain stream": lambda: grain.MapDataset.range(10).to_iter_dataset(),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("remainder", "length", "per_epoch", "updates"),
    [("drop", 8, 2, 4), ("carry", 10, 2.5, 5), ("flush", 10, 3, 6)],
)
def test_epoch_ends(loader, remainder, length, per_epoch, updates):
    tx, data = jaxaccum.accumulate_gradient(
        optax.sgd(1.0), LOADERS[loader](), 4, remainder=remainder
    )
    param, state = 0.0, tx.init(0.0)
    for _ in range(2):
        assert [batch for batch, _ in data] == list(range(length))
        for _, flush in data:
            param, state = apply(tx, param, state, jnp.ones(()), flush=flush)
    assert state.updates == -param == updates
    if loader == "grain stream":
        with pytest.raises(TypeError, match="no length"):
            len(data)
    else:
        assert (len(data), data.updates_per_epoch) == (length, per_epoch)
        assert data.total_updates(2) == updates


def test_a_pytorch_data_loader():
    torch = optional("torch")
    dataset = torch.utils.data.TensorDataset(torch.ones(10, 3), torch.zeros(10))
    data = windows(torch.utils.data.DataLoader(dataset, batch_size=2), 2)
    engine = jaxaccum.Engine(
        lambda w, x: x @ w,
        jaxaccum.GradientAccumulation(optax.sgd(0.1), 2),
        lambda y, target: jnp.mean((y - target) ** 2),
    )
    _, history = engine.fit(engine.init(jnp.ones(3)), data, progress=False)
    assert history["weight"] == [4, 4, 2] and data.updates_per_epoch == 3


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("remainder", ["flush", "drop", "carry"])
def test_at_most_one_window_is_held(remainder, steps):
    made, most = [], 0

    def stream():
        for _ in range(23):
            batch = np.zeros(1)
            made.append(weakref.ref(batch))
            yield batch

    for _ in windows(stream(), steps, remainder):
        most = max(most, sum(ref() is not None for ref in made))
    assert 1 <= most <= steps


@pytest.mark.parametrize("remainder", ["flush", "drop", "carry"])
def test_an_epoch_is_never_silently_empty(remainder):
    data = windows((x for x in range(4)), 2, remainder)
    assert len(list(data)) == 4
    with pytest.raises(ValueError, match="exhausted after one pass"):
        list(data)
    with pytest.raises(ValueError, match=r"no batches|0 batches"):
        list(windows([], 2, remainder))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: windows([1, 2, 3], 4, "drop"), "3 batches, fewer than steps=4"),
        (lambda: list(windows(iter([1, 2, 3]), 4, "drop")), "3 batches, fewer than steps=4"),
        (lambda: windows([1], lambda updates: 2), "steps must be"),
        (lambda: windows([1], 2, "pad"), "remainder must be"),
        (lambda: windows(4, 2), "loader must be iterable"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def refilling(make):
    batch = make()
    for value in 1, 10, 100, 1000:
        batch["x"][...] = value
        yield batch


REFILLED = {
    "dict": lambda: {"x": np.zeros(64, np.float32)},
    "UserDict": lambda: collections.UserDict(x=np.zeros(64, np.float32)),
    "torch": lambda: {"x": optional("torch").zeros(64)},
}


@pytest.mark.parametrize("remainder", ["flush", "drop", "carry"])
@pytest.mark.parametrize("kind", REFILLED)
def test_a_loader_may_refill_its_arrays(kind, remainder):
    held = windows(refilling(REFILLED[kind]), 4, remainder)
    assert [float(batch["x"][0]) for batch, _ in held] == [1, 10, 100, 1000]
    tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), 4)
    engine = jaxaccum.Engine(jnp.multiply, tx, jnp.mean, batch_fn=lambda b: (b["x"], None))
    state = engine.init(1.0)
    assert engine.evaluate(state, refilling(REFILLED[kind]))["loss"] == 277.75
    _, history = engine.fit(state, refilling(REFILLED[kind]), remainder=remainder, progress=False)
    assert history["loss"] == [277.75]


@dataclasses.dataclass(frozen=True)
class Record:
    x: np.ndarray
    source: object


HOLDERS = {
    "column": (lambda: pd.Series([0.0]), lambda batch: batch.iloc),
    "frame": (lambda: pd.DataFrame({"x": [0.0]}), lambda batch: batch.iloc),
    "column in a pair": (lambda: (pd.Series([0.0]), "text"), lambda batch: batch[0].iloc),
    "list": (lambda: [0.0], lambda batch: batch),
    "array": (lambda: array.array("d", [0.0]), lambda batch: batch),
    "object": (lambda: Record(np.zeros(1), threading.Lock()), lambda batch: batch.x),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_loader_may_refill_whatever_holds_its_numbers(kind):
    make, numbers = HOLDERS[kind]

    def loader(batch):
        for value in 0.0, 1.0, 2.0:
            numbers(batch)[0] = value
            yield batch

    assert [np.sum(numbers(batch)[0]) for batch, _ in windows(loader(make()), 2)] == [0, 1, 2]


def mean_engine(steps, **options):
    tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps)
    return jaxaccum.Engine(jnp.multiply, tx, jnp.mean, **options)


@pytest.mark.parametrize(
    ("steps", "remainder"),
    [(2, "flush"), (2, "drop"), (2, "carry"), (lambda updates: 3 - 2 * updates, "flush")],
)
@pytest.mark.sweep
def test_fit_takes_no_batch_that_it_does_not_use(steps, remainder):
    engine, iterator = mean_engine(steps), iter([(np.ones(1), None)] * 10)
    engine.fit(engine.init(0.0), iterator, updates=2, remainder=remainder, progress=False)
    assert len(list(iterator)) == 6


@pytest.mark.parametrize("form", [dict, collections.UserDict, "BatchEncoding"])
def test_hugging_face_batches(form):
    form = optional("transformers").BatchEncoding if form == "BatchEncoding" else form
    engine = mean_engine(1, batch_fn=lambda batch: (batch["ids"][:, 1], None))
    batch = form({"ids": [[0, 2], [0, 4]], "text": ["a", "b"]})
    state, logs = engine.train_step(engine.init(0.0), batch)
    assert (state.params, logs["weight"]) == (-3, 2)
    with pytest.raises(ValueError, match=r"batch\['ids'\] differ in length"):
        engine.train_step(state, form({"ids": [[0, 2], [4]]}))


@pytest.mark.parametrize(
    ("steps", "remainder"),
    [
        (4, "flush"),
        (4, "drop"),
        (4, "carry"),
        (1, None),
        (lambda n: n + 1, None),
        (lambda n: n + 1, "carry"),
    ],
)
@pytest.mark.sweep
def test_total_updates_is_what_fit_makes(steps, remainder):
    engine = mean_engine(steps)
    loader = lambda epoch: iter([(np.ones(1), None)] * (5 + 3 * epoch))
    for data in loader, list(loader(1)):
        _, history = engine.fit(
            engine.init(0.0), data, epochs=3, remainder=remainder, progress=False
        )
        assert engine.total_updates(data, 3, remainder=remainder) == len(history["update"])
    with pytest.raises(TypeError, match="would use it up"):
        engine.total_updates(loader(0), 1)
