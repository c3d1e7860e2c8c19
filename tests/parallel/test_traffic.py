"""Without `mesh=`, sharded work is divided among the devices, and little is sent."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    apply,
    assert_close,
    count_tokens,
    large_batch,
    make_mesh,
    mlp_params,
    predict,
    token_batch,
    token_loss,
)
from hlo import bytes_sent
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from runs import token_engine

import jaxaccum

MESH = make_mesh(4)
on = lambda *spec: NamedSharding(MESH, P(*spec))


def plain_loss(embedding, hidden, labels):
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ embedding.T, labels).mean()


def tiled_loss(embedding, hidden, labels, chunk_size=None):
    return jaxaccum.linear_cross_entropy(hidden, embedding, labels, chunk_size=chunk_size)


@pytest.mark.parametrize("spec", [(), ("data",), (None, "data")])
@pytest.mark.on_cpu
@pytest.mark.sweep
def test_the_tiled_loss_sends_at_most_twice_what_the_plain_one_does(spec):
    args = (
        jax.ShapeDtypeStruct((65536, 1024), jnp.float32, sharding=on(*spec)),
        jax.ShapeDtypeStruct((8, 2048, 1024), jnp.float32, sharding=on("data")),
        jax.ShapeDtypeStruct((8, 2048), jnp.int32, sharding=on("data")),
    )
    shardings = on(), (on(*spec), on("data"))
    tiled, plain = (
        jax.jit(jax.value_and_grad(loss, (0, 1)), out_shardings=shardings).lower(*args).compile()
        for loss in (tiled_loss, plain_loss)
    )
    assert bytes_sent(tiled.as_text()) <= 2 * bytes_sent(plain.as_text())
    assert tiled.memory_analysis().temp_size_in_bytes < 2**28  # A device's logits take 2**30.

    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 8)), rng.normal(size=(4, 9, 8)), rng.integers(0, 300, (4, 9))
    placed = jax.device_put(values, tuple(x.sharding for x in args))
    actual = jax.jit(jax.value_and_grad(tiled_loss, (0, 1)), static_argnums=3)(
        *placed, 1 if spec else 2
    )
    assert_close(actual, jax.value_and_grad(plain_loss, (0, 1))(*values))


@pytest.mark.parametrize(("axis", "rows", "each"), [("data", 8, 2), ("data", 6, 6), ("fsdp", 8, 8)])
@pytest.mark.sweep
def test_the_engine_splits_a_batch_over_the_mesh_of_its_parameters(axis, rows, each):
    seen, batch = [], token_batch(rows)

    def model(params, x):
        jax.debug.inspect_array_sharding(
            x, callback=lambda s: seen.append(s.shard_shape(x.shape)[0])
        )
        return predict(params, x)

    engine = token_engine(optax.sgd(0.1), model)
    params = jax.device_put(mlp_params(), NamedSharding(Mesh(MESH.devices, (axis,)), P(axis)))
    state, _ = engine.train_step(engine.init(params), batch)
    assert set(seen) == {each}
    assert_close(state.params, large_batch(optax.sgd(0.1), mlp_params(), [batch]))


@pytest.mark.slow
def test_memory_from_shapes_is_that_of_the_real_state():
    engine = token_engine(jaxaccum.GradientAccumulation(optax.adam(0.1), 2), hooks=[jaxaccum.EMA()])
    params, batch = jax.device_put(mlp_params(), on("data")), token_batch(8)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    abstract = engine.init(shapes)
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(abstract))
    expected = engine.memory(engine.init(params), batch)
    assert engine.memory(abstract, batch).parts == pytest.approx(expected.parts, rel=0.05)
    assert expected.parts["parameters"] == optax.tree.size(params)  # A quarter, of 4 bytes each.


@pytest.mark.slow
def test_another_name_for_the_data_axis():
    mesh, batch, sgd = Mesh(MESH.devices, ("batch",)), token_batch(8), optax.sgd(0.1)
    options, params = {"mesh": mesh, "mesh_axis": "batch"}, mlp_params()
    tx = jaxaccum.GradientAccumulation(sgd, 1, **options)
    local = lambda params, batch: (jax.grad(token_loss)(params, batch), count_tokens(batch))
    grads, weight = jax.jit(jaxaccum.per_replica(local, mesh, "batch"))(params, batch)
    grad_fn = jaxaccum.value_and_grad(
        token_loss, microbatch_size=4, weight_fn=count_tokens, **options
    )
    engine = token_engine(tx)
    results = (
        apply(tx, params, tx.init(params), grads, weight=weight)[0],
        apply(sgd, params, sgd.init(params), jax.jit(grad_fn)(params, batch)[1])[0],
        engine.train_step(engine.init(params), batch)[0].params,
    )
    assert_close(results, [large_batch(sgd, params, [batch])] * 3)
