"""`fuse` on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_mesh, skip_unless_devices
from hlo import collectives
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from stacked import PARAMS, batches, blocks, holds_stack_gradient, run, scratch, step_of

import jaxaccum
from jaxaccum import GradientAccumulation, fuse
from jaxaccum.base import compat

pytestmark = pytest.mark.filterwarnings("error:fuse")
SGD = optax.sgd(0.1)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
ROWS = np.float32(np.random.default_rng(0).normal(size=(4, 8, 32)))


def put(tree, mesh, *axes):
    return jax.device_put(tree, NamedSharding(mesh, P(*axes)))


def loss_and_count(stack, x):
    counts = x[:, 0] > -0.5
    return jnp.mean(blocks(x, stack) ** 2, where=counts[:, None]), counts.sum()


def large_batch(rows):
    grads, _ = jax.grad(loss_and_count, has_aux=True)(PARAMS["stack"], np.concatenate(rows))
    return PARAMS["stack"] - 0.1 * grads


def replica_step(tx, mesh, change_count=lambda count: count):
    def step(stack, state, x):
        grad_fn = jax.value_and_grad(loss_and_count, has_aux=True)
        (loss, count), grads = jaxaccum.per_replica(grad_fn, mesh)(stack, x)
        updates, state = tx.update(grads, state, stack, weight=change_count(count), value=loss)
        return stack + updates, state, loss.mean()

    return step


@KINDS
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
@pytest.mark.sweep
def test_with_a_mesh(kind, shape):
    mesh = make_mesh(*shape, kind=kind)
    tx = GradientAccumulation(SGD, 4, mesh=mesh)
    stack, rows = put(PARAMS["stack"], mesh), [put(x, mesh, "data") for x in ROWS]
    step, state = fuse(replica_step(tx, mesh)), tx.init(stack)
    assert_close(run(jax.jit(step), stack, state, rows)[0], large_batch(ROWS))
    assert not holds_stack_gradient(step, stack, state, rows[0])
    moves = collectives(jax.jit(step), stack, state, rows[0])
    assert [(x.kind, x.in_branch) for x in moves if x.elements > 8] == [("all-reduce", True)]


@pytest.mark.on_cpu
@pytest.mark.slow
def test_with_a_mesh_it_saves_the_memory_of_a_gradient():
    mesh = make_mesh(4)
    tx = GradientAccumulation(SGD, 4, mesh=mesh)
    args = put(PARAMS["stack"], mesh), tx.init(PARAMS["stack"]), put(ROWS[0], mesh, "data")
    step = replica_step(tx, mesh)
    assert holds_stack_gradient(step, *args)
    assert scratch(fuse(step), *args) < 1.3  # A CPU's all-reduce does not work in place.


@pytest.mark.slow
def test_a_weight_that_is_changed_outside_per_replica_is_warned_of():
    mesh = make_mesh(4)
    tx = GradientAccumulation(SGD, 4, mesh=mesh)
    step = jax.jit(fuse(replica_step(tx, mesh, lambda count: 2 * count)))
    with pytest.warns(UserWarning, match="results of per_replica"):
        stack, _ = run(step, PARAMS["stack"], tx.init(PARAMS["stack"]), ROWS)
    assert_close(stack, large_batch(ROWS))


@pytest.mark.slow
def test_two_optimizers_with_a_mesh():
    mesh = make_mesh(4)
    tx = GradientAccumulation(SGD, 2, mesh=mesh)

    def step(stacks, states, x):
        loss_fn = lambda stacks, x: jnp.mean(blocks(blocks(x, stacks[0]), stacks[1]) ** 2)
        grads = jaxaccum.per_replica(jax.grad(loss_fn), mesh)(stacks, x)
        updates, states = zip(*map(tx.update, grads, states))
        return optax.apply_updates(stacks, updates), states

    stacks = PARAMS["stack"], PARAMS["stack"] / 2
    args = stacks, tuple(map(tx.init, stacks))
    assert not holds_stack_gradient(fuse(step), *args, ROWS[0])
    assert_close(*(run(jax.jit(fn), *args, ROWS[:2])[0] for fn in (fuse(step), step)))


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("fused", ["inside", "outside"])
@pytest.mark.sweep
def test_with_an_axis_name_in_shard_map(check_vma, fused):
    tx = GradientAccumulation(SGD, 4, axis_name="data")

    def window(stack, rows):
        def step(carry, x):
            stack, state = carry
            own = compat.vary(stack, frozenset({"data"})) if check_vma else stack
            grads, count = jax.grad(loss_and_count, has_aux=True)(own, x)
            updates, state = tx.update(grads, state, stack, weight=count)
            return (stack + updates, state), None

        return jax.lax.scan(step, (stack, tx.init(stack)), rows)[0][0]

    specs = {"in_specs": (P(), P(None, "data")), "out_specs": P()}
    mapped = lambda fn: jax.shard_map(fn, mesh=make_mesh(4), check_vma=check_vma, **specs)
    step = jax.jit(mapped(fuse(window)) if fused == "inside" else fuse(mapped(window)))
    assert not holds_stack_gradient(step, PARAMS["stack"], ROWS)
    assert_close(step(PARAMS["stack"], ROWS), large_batch(ROWS))


@pytest.mark.slow
def test_with_an_axis_name_in_pmap():
    skip_unless_devices(4)
    tx = GradientAccumulation(SGD, 4, axis_name="data")
    step = jax.pmap(fuse(step_of(tx, loss_and_count)), "data")
    start = jax.tree.map(lambda x: np.stack([x] * 4), (PARAMS["stack"], tx.init(PARAMS["stack"])))
    stacks, _ = run(step, *start, ROWS.reshape(4, 4, 2, 32))
    assert_close(np.asarray(stacks)[3], large_batch(ROWS))


@pytest.mark.parametrize("axes", [(None, "data"), (None, None, "data")], ids=str)
@pytest.mark.slow
def test_sharded_parameters_are_not_gathered(axes):
    mesh, tx = make_mesh(4), GradientAccumulation(SGD, 2)
    params = {
        "embedding": put(PARAMS["embedding"], mesh, "data"),
        "stack": put(PARAMS["stack"], mesh, *axes),
    }
    tokens = [put(x, mesh, "data") for x in batches(4, rows=8)]
    fused, plain = jax.jit(fuse(step_of(tx))), jax.jit(step_of(tx))
    actual, expected = (run(step, params, tx.init(params), tokens) for step in (fused, plain))
    assert_close(actual, expected)
    assert actual[1].buffer["stack"].sharding == params["stack"].sharding
    largest = lambda step: max(x.elements for x in collectives(step, *actual, tokens[0]))
    assert largest(fused) <= largest(plain) < params["stack"].size / 4


@pytest.mark.slow
def test_explicitly_sharded_parameters_are_not_gathered():
    mesh, tx = make_mesh(4, kind=AxisType.Explicit), GradientAccumulation(SGD, 2)

    def loss_fn(stack, x):
        layer = lambda h, w: (jnp.tanh(jnp.dot(h, w, out_sharding=NamedSharding(mesh, P()))), None)
        return jax.lax.scan(layer, x, stack)[0].sum(), 1

    with jax.set_mesh(mesh):
        stack = put(PARAMS["stack"] * 8, mesh, None, None, "data")
        fused, plain = jax.jit(fuse(step_of(tx, loss_fn))), jax.jit(step_of(tx, loss_fn))
        actual, expected = (run(step, stack, tx.init(stack), ROWS[:2]) for step in (fused, plain))
        assert_close(actual, expected, 1e-4)
        assert not holds_stack_gradient(fused, *actual, ROWS[0])
        assert max(x.elements for x in collectives(fused, *actual, ROWS[0])) < stack.size / 4


@KINDS
@pytest.mark.sweep
def test_the_tiled_loss_on_explicit_axes_names_a_remedy_that_works(kind, recwarn):
    mesh, tx = make_mesh(2, kind=kind), GradientAccumulation(SGD, 2)
    embedding, rows = put(np.ones((9000, 32), np.float32), mesh), put(ROWS[0], mesh, "data")
    loss_fn = lambda w, x: (jaxaccum.linear_cross_entropy(x, w, np.arange(8)), 8)
    jax.jit(fuse(step_of(tx, loss_fn))).trace(embedding, tx.init(embedding), rows)
    remedies = ["give the mesh Auto" in str(x.message) for x in recwarn if "fuse" in str(x.message)]
    assert remedies == ([True] if kind == AxisType.Explicit else [])
