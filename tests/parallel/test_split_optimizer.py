"""`shard_optimizer=True` splits the optimizer's state, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stacked
from helpers import (
    apply,
    assert_close,
    assert_identical,
    count_tokens,
    large_batch,
    make_mesh,
    mlp_params,
    split,
    token_batch,
    token_loss,
)
from hlo import collectives
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optimizers import OPTIMIZERS
from runs import token_engine

import jaxaccum
from jaxaccum import GradientAccumulation

pytestmark = pytest.mark.filterwarnings("error:fuse")
BATCHES = [token_batch(8, seed) for seed in range(2)]
MICROBATCHES = [piece for batch in BATCHES for piece in split(batch, 4)]
ADAM = optax.adam(0.05)
by_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)


def on(mesh, tree, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def step_of(tx, mesh, loss_fn=token_loss, count=count_tokens):
    def local(params, batch):
        return *jax.value_and_grad(loss_fn)(params, batch), count(batch)

    def step(params, state, batch):
        loss, grads, weight = jaxaccum.per_replica(local, mesh)(params, batch)
        return apply(tx, params, state, grads, weight=weight, value=loss)

    return step


def train(tx, mesh, params, batches=MICROBATCHES, wrap=lambda step: step):
    step, state = jax.jit(wrap(step_of(tx, mesh)), donate_argnums=(0, 1)), tx.init(params)
    before = parts((params, state))
    for batch in batches:
        params, state = jax.block_until_ready(step(params, state, on(mesh, batch, "data")))
    assert parts((params, state)) == before
    return params, state


def parts(tree):
    return [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(tree)]


# One of each kind: element-wise, with factors, norms or products of leaves, with copies or a value.
@pytest.mark.parametrize(
    "name", ["adafactor", "sm3", "lamb", "muon", "prodigy", "lbfgs", "polyak_sgd", "partition"]
)
@pytest.mark.sweep
def test_an_optimizer_gives_the_update_of_the_large_batch(name):
    mesh, optimizer = make_mesh(4), OPTIMIZERS[name]()
    tx = GradientAccumulation(optimizer, 2, mesh=mesh, shard_optimizer=True)
    params, _ = train(tx, mesh, on(mesh, mlp_params()))
    assert_close(params, large_batch(optimizer, mlp_params(), BATCHES), 1e-4)


@by_kind
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.sweep
def test_fused_with_clipping_and_leaves_that_do_not_divide(kind, steps):
    mesh, start = make_mesh(4, kind=kind), {**mlp_params(), "odd": jnp.ones((3, 5))}
    muon = optax.contrib.muon(0.05, weight_decay=0.1)
    options = {"clip_norm": 0.5, "handlers": [optax.trace(0.5)], "shard_optimizer": True}
    tx = GradientAccumulation(muon, steps, mesh=mesh, **options)
    chain = optax.chain(optax.trace(0.5), optax.clip_by_global_norm(0.5), muon)
    expected = large_batch(chain, start, BATCHES)
    batches = BATCHES if steps == 1 else MICROBATCHES
    params, state = train(tx, mesh, on(mesh, start), batches, jaxaccum.fuse)
    assert_close(params, expected, 1e-4)
    assert parts(state.handler_states) == [(2,), (3, 5), (1, 8), (2, 2)]


@by_kind
@pytest.mark.parametrize("replicas, is_split", [(2, True), (1, True), (1, False)])
@pytest.mark.sweep
def test_a_second_axis_keeps_its_share_and_is_not_gathered(kind, replicas, is_split):
    mesh, start = make_mesh(replicas, 2, kind=kind), {"w": np.ones((32, 32), np.float32)}
    options = {"mesh": mesh, "shard_optimizer": is_split, "handlers": [optax.trace(0.5)]}
    tx, params = GradientAccumulation(ADAM, 1, **options), on(mesh, start, "model")
    grads = np.random.default_rng(0).normal(size=(replicas, 32, 32)).astype(np.float32)
    args = params, tx.init(params), on(mesh, {"w": grads}, "data", "model")
    step = jax.jit(lambda *args: apply(tx, *args))
    params, state = step(*args)
    assert_close(params, apply(ADAM, start, ADAM.init(start), {"w": grads.mean(0)})[0])
    assert parts(params) == [(16, 32)]
    assert parts((optax.tree.get(state, "mu"), state.handler_states)) == [(16, 32 // replicas)] * 2
    # A device's half of the gradient is summed, and its half of the updates is gathered.
    if jax.__version_info__[:2] == (0, 11) and mesh.explicit_axes and replicas > 1:
        pytest.xfail("This JAX gathers over Explicit axes at the edges of a shard_map.")
    sent = sum(move.elements for move in collectives(step, *args))
    assert round(sent / (16 * 32)) == (2 if replicas > 1 else 0)


@pytest.mark.slow
def test_a_window_exchanges_its_gradient_once_and_an_open_one_nothing():
    mesh = make_mesh(4)
    tx = GradientAccumulation(ADAM, 2, mesh=mesh, clip_norm=1.0, shard_optimizer=True)
    params, tokens = on(mesh, stacked.PARAMS), on(mesh, np.arange(4), "data")
    step = step_of(tx, mesh, lambda *args: stacked.loss_and_count(*args)[0], len)
    moves = collectives(jax.jit(jaxaccum.fuse(step)), params, tx.init(params), tokens)
    assert all(move.in_branch for move in moves)
    size = optax.tree.size(params)
    gathered = sum(move.elements for move in moves if move.kind == "all-gather")
    assert gathered == size and sum(move.elements for move in moves) < 2.01 * size


@pytest.mark.slow
def test_flush_and_a_skipped_window():
    mesh, params = make_mesh(2), np.zeros(4, np.float32)
    options = {"mesh": mesh, "shard_optimizer": True, "nonfinite": "skip_window"}
    tx = GradientAccumulation(optax.sgd(1.0, 0.5), 2, **options)
    state, update = tx.init(params), jax.jit(tx.update)
    for grads in np.nan, 1.0, [[1.0], [3.0]]:
        updates, state = update(np.broadcast_to(np.float32(grads), (2, 4)), state)
        assert not updates.any()
    updates, state = jaxaccum.flush(tx, state, params)
    assert (updates == -2).all() and jaxaccum.report(state).skipped_windows == 1


def engine_on(devices, split, optimizer=ADAM, kind=AxisType.Auto):
    mesh = make_mesh(devices, kind=kind) if devices else None
    tx = GradientAccumulation(optimizer, 2, mesh=mesh, shard_optimizer=split)
    return token_engine(tx, hooks=[jaxaccum.EMA()])


def fit(engine, params, batches=MICROBATCHES, **options):
    return engine.fit(engine.init(params), batches, progress=False, **options)[0]


@by_kind
@pytest.mark.sweep
def test_the_engine_and_its_memory_before_allocating(kind):
    engine = engine_on(4, True, kind=kind)
    state = fit(engine, mlp_params())
    assert_close(state.params, large_batch(ADAM, mlp_params(), BATCHES))
    assert parts(optax.tree.get(state, "mu")) == [(2,), (1, 8), (2, 2)]
    abstract = engine.init(jax.eval_shape(mlp_params))
    assert parts(state) == parts(engine.init(mlp_params())) == parts(abstract)


@pytest.mark.slow
def test_in_bfloat16_draws_the_same_noise():
    params, optimizer = optax.tree.cast(mlp_params(), jnp.bfloat16), jaxaccum.in_bfloat16(ADAM)
    whole, parted = (fit(engine_on(2, split, optimizer), params) for split in (False, True))
    assert_identical(parted.params, whole.params)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_devices_with_the_option_on_or_off(tmp_path):
    for updates, (devices, is_split) in enumerate([(4, True), (2, True), (0, False), (4, True)], 1):
        engine = engine_on(devices, is_split)
        state = fit(engine, mlp_params(), updates=updates, checkpoint_dir=tmp_path)
        assert parts(state) == parts(engine.init(mlp_params()))
    assert_close(state.params, large_batch(ADAM, mlp_params(), BATCHES * 2))


@by_kind
@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*shard_optimizer")
def test_a_state_that_the_user_split_gives_the_same_update(kind):
    mesh = make_mesh(2, kind=kind)
    tx, params = GradientAccumulation(optax.sgd(1.0, 0.5), 1, mesh=mesh), on(mesh, jnp.zeros(4))
    state = tx.init(params)
    state = state._replace(inner_state=on(mesh, state.inner_state, "data"))
    updates, state = jax.jit(tx.update)(on(mesh, jnp.ones((2, 4)), "data"), state, params)
    assert (np.array(updates) == -1).all()


@pytest.mark.slow
def test_without_a_mesh_it_is_an_error():
    with pytest.raises(ValueError, match="needs mesh="):
        GradientAccumulation(ADAM, 2, axis_name="data", shard_optimizer=True)
