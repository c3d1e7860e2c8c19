import weakref

import grain
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply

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
    torch = pytest.importorskip("torch")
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


def test_bad_arguments():
    with pytest.raises(ValueError, match="3 batches, fewer than steps=4"):
        windows([1, 2, 3], 4, "drop")
    with pytest.raises(ValueError, match="3 batches, fewer than steps=4"):
        list(windows(iter([1, 2, 3]), 4, "drop"))
    with pytest.raises(ValueError, match="steps must be"):
        windows([1], lambda updates: 2)
    with pytest.raises(ValueError, match="remainder must be"):
        windows([1], 2, "pad")
    with pytest.raises(TypeError, match="loader must be iterable"):
        windows(4, 2)
