"""Resuming with loaders that differ from before, or that know their own position."""

import functools
import signal

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import optional

import jaxaccum

pytestmark = pytest.mark.filterwarnings("error:The resumed run")


@functools.cache
def counting_engine(steps):
    """Its model's state counts how often each row has been trained on."""

    def model(w, rows, state):
        return w * rows, state.at[rows].add(1)

    tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps)
    batch_fn = lambda batch: (batch["row"] if isinstance(batch, dict) else batch, None)
    return jaxaccum.Engine(model, tx, jnp.mean, batch_fn=batch_fn)


def fit(folder, loader, steps=2, rows=32, **options):
    engine = counting_engine(steps)
    state = engine.init(0.0, model_state=jnp.zeros(rows, int))
    state, history = engine.fit(state, loader, checkpoint_dir=folder, progress=False, **options)
    return state.model_state.tolist(), history


def in_batches(size, rows=tuple(range(32))):
    return [np.array(rows[start : start + size]) for start in range(0, len(rows), size)]


@pytest.mark.parametrize("remainder", ["flush", "drop"])
@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2)])
def test_another_split_goes_on_at_the_same_row(before, after, remainder, tmp_path):
    fit(tmp_path, in_batches(before), 8 // before, updates=1, remainder=remainder)
    counts, history = fit(tmp_path, in_batches(after), 8 // after, remainder=remainder)
    assert counts == [1] * 32 and history["weight"] == [8] * 4


def test_another_split_may_pad_to_other_lengths(tmp_path):
    def collated(size):
        tokens = lambda rows: (np.arange(rows.max() + 4) < rows[:, None] + 4) * (rows[:, None] + 1)
        return [{"row": rows, "tokens": tokens(rows)} for rows in in_batches(size, range(16))]

    fit(tmp_path, collated(4), updates=1)
    assert fit(tmp_path, collated(8))[0][:16] == [1] * 16


def test_rows_that_are_repeated_are_named(tmp_path):
    fit(tmp_path, in_batches(4), updates=1)
    with pytest.warns(UserWarning, match="2 rows, 6 to 7, are repeated"):
        counts, _ = fit(tmp_path, in_batches(6))
    assert counts == [1] * 6 + [2] * 2 + [1] * 24


@pytest.mark.parametrize("stop", [{"updates": 3}, {"epochs": 1}], ids=str)
def test_another_order_draws_a_warning(stop, tmp_path):
    fit(tmp_path, in_batches(4), **stop)
    with pytest.warns(UserWarning, match="not exact.*another order"):
        fit(tmp_path, in_batches(4, range(31, -1, -1)), epochs=2)


def test_the_same_live_iterator_goes_on_where_it_stands(tmp_path):
    iterator = iter(in_batches(4))
    fit(tmp_path, iterator, updates=1)
    with pytest.warns(UserWarning, match="not exact.*read from before"):
        assert fit(tmp_path, iterator)[0] == [1] * 32


class Source:
    """Rows that count how often they are read."""

    reads = 0

    def __len__(self):
        return 400

    def __getitem__(self, index):
        Source.reads += 1
        return np.int64(index)


def from_grain(size):
    rows = grain.MapDataset.source(Source()).shuffle(seed=0).batch(size)
    return rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def from_torchdata(size):
    loader = optional("torchdata.stateful_dataloader").StatefulDataLoader
    generator = optional("torch").Generator().manual_seed(0)
    return loader(Source(), batch_size=size, shuffle=True, generator=generator)


def from_datasets(size):
    rows = optional("datasets").Dataset.from_dict({"row": range(400)}).to_iterable_dataset(50)
    return rows.map(lambda x: {"row": int(Source()[x["row"]])}).batch(size)


STATEFUL = {
    "grain": from_grain,
    "grain iterator": lambda size: iter(from_grain(size)),
    "torchdata": from_torchdata,
    "datasets": from_datasets,
}


@pytest.mark.parametrize("library", STATEFUL)
def test_a_loader_with_a_state_is_not_read_again(library, tmp_path):
    fit(tmp_path, STATEFUL[library](4), rows=400, updates=40)
    Source.reads = 0
    counts, _ = fit(tmp_path, STATEFUL[library](4), rows=400, updates=41)
    assert Source.reads < 40 and sorted(set(counts)) == [0, 1] and sum(counts) == 41 * 8
    epochs = 1 if "iterator" in library else 2
    assert fit(tmp_path, STATEFUL[library](4), rows=400, epochs=epochs)[0] == [epochs] * 400


@pytest.mark.parametrize("library", STATEFUL)
def test_a_loaders_state_is_not_trusted_for_another_split(library, tmp_path):
    fit(tmp_path, STATEFUL[library](4), rows=400, updates=10)
    assert fit(tmp_path, STATEFUL[library](2), steps=4, rows=400)[0] == [1] * 400


@pytest.mark.parametrize("remainder", ["flush", "drop", "carry"])
def test_a_loader_with_a_state_resumes_in_mid_window(remainder, tmp_path):
    def interrupt_once(rows):
        if rows[0] == 20 and not any(tmp_path.glob("checkpoint*")):
            signal.raise_signal(signal.SIGINT)
        return rows

    rows = grain.MapDataset.range(32).batch(2).map(interrupt_once)
    loader = rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(tmp_path, loader, steps=4, remainder=remainder)
    assert caught.value.state.opt_state.micro_step > 0
    counts, history = fit(tmp_path, loader, steps=4, remainder=remainder)
    assert counts == [1] * 32 and history["weight"] == [8] * 4


def test_a_resumed_run_holds_its_state_once(tmp_path, monkeypatch):
    engine = jaxaccum.Engine(
        jnp.multiply, jaxaccum.GradientAccumulation(optax.adamw(0.1), 2), jnp.mean
    )
    params, data, counts = np.ones((7, 13), np.float32), [(np.ones((1, 1, 1)), None)] * 4, []
    count = lambda *_: counts.append(sum(x.shape == (7, 13) for x in jax.live_arrays()))
    options = {"checkpoint_dir": tmp_path, "progress": False, "callback": count}
    engine.fit(engine.init(params), data, updates=1, **options)
    placed_like = jaxaccum.parallel.mesh.placed_like
    monkeypatch.setattr(
        jaxaccum.parallel.mesh, "placed_like", lambda *args: count() or placed_like(*args)
    )
    given = engine.init(params)
    engine.fit(given, data, updates=2, **options)
    assert len(counts) > 4 and max(counts) == 4


def test_persistent_workers_give_every_later_epoch_whole(tmp_path):
    datasets, torchdata = optional("datasets"), optional("torchdata.stateful_dataloader")

    def loader():
        stream = datasets.Dataset.from_dict({"row": range(16)}).to_iterable_dataset()
        return torchdata.StatefulDataLoader(stream, 2, num_workers=1, persistent_workers=True)

    fit(tmp_path, loader(), rows=16, updates=3)
    assert fit(tmp_path, loader(), rows=16, epochs=3)[0] == [3] * 16
