"""Several devices, simulated on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    NAN,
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
    token_step,
    train,
)
from hlo import collectives
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxaccum
from jaxaccum import GradientAccumulation, per_replica
from jaxaccum.base import compat

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
both_axis_types = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
MOMENTUM = optax.sgd(0.1, momentum=0.9)
BATCH = token_batch(24, empty=[0, 1, 10])  # The first shard of the first micro-batch is padding.
WEIGHTS = sum(x.size for x in mlp_params().values())
TENSOR_PARALLEL = {"w1": P(None, "model"), "b1": P("model"), "w2": P("model", None)}
FSDP = {"w1": P("data"), "b1": P("data"), "w2": P("data")}


def put(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def local_gradients(params, batch, state, loss_fn=token_loss):
    scaled = lambda params: jaxaccum.scale_loss(loss_fn(params, batch), state)
    return jax.grad(scaled)(params), loss_fn(params, batch), count_tokens(batch)


def deferred_step(tx, mesh, loss_fn=token_loss):
    @jax.jit
    def step(params, state, batch, flush=False):
        local = lambda params, batch, state: local_gradients(params, batch, state, loss_fn)
        grads, loss, tokens = per_replica(local, mesh)(params, batch, state)
        return apply(tx, params, state, grads, weight=tokens, value=loss, flush=flush)

    return lambda params, state, batch, *flush: step(
        params, state, put(batch, mesh, P("data")), *flush
    ), step


def assert_replicas_identical(tree):
    for leaf in jax.tree.leaves(tree):
        copies = {}
        for shard in leaf.addressable_shards:
            assert_identical(shard.data, copies.setdefault(str(shard.index), shard.data))


def assert_same_sharding(tree, like):
    for x, y in zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


@both_axis_types
@pytest.mark.parametrize("specs", [P(), FSDP, TENSOR_PARALLEL], ids=["data", "fsdp", "tensor"])
@pytest.mark.sweep
def test_without_mesh_any_sharding_is_right_and_the_buffer_keeps_it(specs, kind):
    mesh = make_mesh(2, 2, kind=kind)

    def loss_fn(params, batch):
        return token_loss(compat.reshard(params, P()) if kind == EXPLICIT else params, batch)

    tx = GradientAccumulation(MOMENTUM, 3, clip_norm=0.5, nonfinite="skip_microbatch")
    expected = large_batch(
        optax.chain(optax.clip_by_global_norm(0.5), MOMENTUM), mlp_params(), [BATCH]
    )
    whole = jax.value_and_grad(token_loss)(mlp_params(), BATCH)
    start = put(mlp_params(), mesh, specs)
    with jax.set_mesh(mesh):
        batches = [put(batch, mesh, P("data")) for batch in split(BATCH, 8)]
        params, state = train(token_step(tx, loss_fn), start, tx.init(start), batches)
        assert_close(params, expected)
        assert_same_sharding(state.buffer, start)
        assert_same_sharding(jax.jit(tx.init)(start).buffer, start)
        moves = collectives(jax.jit(tx.update), start, state, start)
        assert all(move.kind == "all-reduce" and move.elements <= 8 for move in moves)

        grad_fn = jaxaccum.value_and_grad(loss_fn, microbatch_size=10, weight_fn=count_tokens)
        loss, grads = jax.jit(grad_fn)(start, put(BATCH, mesh, P("data")))
        assert_close((loss, grads), whole)
        assert_same_sharding(grads, start)


@both_axis_types
@pytest.mark.sweep
def test_without_mesh_the_rows_of_a_microbatch_stay_spread(kind):
    mesh = make_mesh(4, kind=kind)
    grad_fn = jax.jit(jaxaccum.value_and_grad(token_loss, microbatch_size=8))
    with jax.set_mesh(mesh):
        moves = collectives(grad_fn, put(mlp_params(), mesh, P()), put(BATCH, mesh, P("data")))
    assert any(m.in_loop and "f32[4,8]" in m.text.replace("[8,4]", "[4,8]") for m in moves)
    assert all(move.kind == "all-reduce" for move in moves)


@both_axis_types
@pytest.mark.sweep
def test_a_sharded_batch_is_split_into_the_same_microbatches(kind):
    mesh, x = make_mesh(4, kind=kind), np.arange(20.0, dtype=np.float32)
    loss_fn = lambda w, x: w * x.max()
    grad_fn = jax.jit(jaxaccum.value_and_grad(loss_fn, microbatch_size=8, weight_fn=len))
    with jax.set_mesh(mesh):
        assert_close(grad_fn(1.0, put(x, mesh, P("data")))[1], (7 * 8 + 15 * 8 + 19 * 4) / 20)


@pytest.mark.parametrize(
    ("grads", "weights", "expected"),
    [([[0, 2], [2, 4]], [[1, 1], [1, 1]], -2), ([[4, 0]], [[1, 3]], -1)],
    ids=["replicas", "uneven replicas"],
)
@pytest.mark.parametrize("way", ["mesh", "pmap"])
@pytest.mark.sweep
def test_two_replicas(grads, weights, expected, way):
    options = {"mesh": make_mesh(2)} if way == "mesh" else {"axis_name": "data"}
    tx = GradientAccumulation(optax.sgd(1.0), len(grads), **options)
    step = lambda param, state, grad, weight: apply(tx, param, state, grad, weight=weight)
    carry = jnp.zeros(()), tx.init(jnp.zeros(()))
    if way == "pmap":
        step, carry = jax.pmap(step, "data"), jax.tree.map(lambda x: np.stack([x, x]), carry)
    for grad, weight in zip(grads, weights):
        carry = step(*carry, np.float32(grad), np.float32(weight))
    assert np.all(np.asarray(carry[0]) == expected)


@both_axis_types
@pytest.mark.parametrize(("shape", "specs"), [((4,), P()), ((2, 2), TENSOR_PARALLEL)])
@pytest.mark.sweep
def test_mesh_equals_the_large_batch_with_flush_clipping_and_a_scale(shape, specs, kind):
    mesh = make_mesh(*shape, kind=kind)

    def loss_fn(params, batch):
        return token_loss(compat.reshard(params, P()) if kind == EXPLICIT else params, batch)

    tx = GradientAccumulation(MOMENTUM, 2, clip_norm=0.5, loss_scale=1024, mesh=mesh)
    clipped = optax.chain(optax.clip_by_global_norm(0.5), MOMENTUM)
    expected = large_batch(clipped, mlp_params(), split(BATCH, 16))
    loss = token_loss(mlp_params(), split(BATCH, 16)[0])
    step, _ = deferred_step(tx, mesh, loss_fn)
    start, batches = put(mlp_params(), mesh, specs), split(BATCH, 8)
    with jax.set_mesh(mesh):
        fresh = tx.init(start)
        params, state = train(step, start, fresh, batches)
        assert_close(state.last_value, loss)
        assert_same_sharding(state.buffer, fresh.buffer)
        assert_same_sharding(jax.jit(tx.init)(start).buffer, fresh.buffer)
        updates, state = jaxaccum.flush(tx, state, params)
        assert_close(optax.apply_updates(params, updates), expected)
        params, state = step(*train(step, start, fresh, batches[:2]), batches[2], True)
    assert_close(params, expected)
    assert_replicas_identical((params, state))


@pytest.mark.parametrize("policy", ["skip_window", "skip_microbatch"])
@pytest.mark.sweep
def test_a_nan_on_one_device_gives_one_decision(policy):
    mesh, scale = make_mesh(4), jaxaccum.DynamicLossScale(init_scale=64)
    tx = GradientAccumulation(MOMENTUM, 3, nonfinite=policy, loss_scale=scale, mesh=mesh)
    broken, masked = jax.tree.map(np.copy, (BATCH, BATCH))
    broken["x"][4], masked["mask"][4:6] = NAN, 0
    step, carry = deferred_step(tx, mesh)[0], (mlp_params(), tx.init(mlp_params()))
    for batch in split(broken, 8):
        carry = step(*carry, batch)
        assert_replicas_identical(carry)
    params, report = carry[0], jaxaccum.report(carry[1])
    assert report.skipped and report.loss_scale == 32
    if policy == "skip_window":
        assert_identical(params, mlp_params())
    else:
        assert report.skipped_microbatches == 1
        assert_close(params, large_batch(MOMENTUM, mlp_params(), [masked]))


def test_no_empty_array_enters_a_shard_map():
    """JAX 0.11's compiler crashes on one."""
    mesh, params = make_mesh(4), mlp_params()
    tx = GradientAccumulation(MOMENTUM, 3, loss_scale=8, mesh=mesh)
    grads = jax.tree.map(lambda x: jnp.stack([x] * 4), params)
    assert "tensor<0x" not in jax.jit(tx.update).lower(grads, tx.init(params), params).as_text()


def rich_params():
    rng = np.random.default_rng(0)
    shapes = {"table": (32, 8), "kernel": (3, 8, 8), "blocks": (2, 8, 8)}
    return {name: jnp.float32(rng.normal(size=shape) / 3) for name, shape in shapes.items()}


def rich_loss(params, batch):
    """An embedding, a convolution and an inner scan."""
    h = params["table"][jnp.abs(batch["x"][..., 0] * 8).astype(int) % 32]
    h = jax.lax.conv_general_dilated(
        h, params["kernel"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )
    h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, params["blocks"])
    return (jnp.square(h).sum(-1) * batch["mask"]).sum() / batch["mask"].sum()


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.sweep
def test_one_gradient_all_reduce_per_window(shape, kind):
    mesh, size = make_mesh(*shape, kind=kind), sum(x.size for x in rich_params().values())
    params, batch = put(rich_params(), mesh, P()), put(BATCH, mesh, P("data"))
    tx = GradientAccumulation(MOMENTUM, 3, clip_norm=99, nonfinite="skip_microbatch", mesh=mesh)
    step, jitted = deferred_step(tx, mesh, rich_loss)
    moves = collectives(jitted, params, tx.init(params), batch)
    assert [(m.kind, m.in_branch, m.elements >= size) for m in moves] == [
        ("all-reduce", True, True)
    ]
    result, _ = train(step, params, tx.init(params), split(BATCH, 8))
    assert_close(result, large_batch(MOMENTUM, rich_params(), [BATCH], rich_loss))

    options = {"microbatch_size": 16, "weight_fn": count_tokens, "mesh": mesh}
    grad_fn = jax.jit(jaxaccum.value_and_grad(rich_loss, **options))
    moves = collectives(grad_fn, params, batch)
    assert all(move.kind == "all-reduce" and not move.in_loop for move in moves)
    assert [move.elements >= size for move in moves if move.elements > 8] == [True]
    assert_close(grad_fn(params, batch), jax.value_and_grad(rich_loss)(rich_params(), BATCH))


def test_multisteps_does_reduce_on_every_microstep():
    mesh, tx = make_mesh(4), optax.MultiSteps(MOMENTUM, 3)
    step = jax.jit(lambda p, s, batch: apply(tx, p, s, jax.grad(token_loss)(p, batch)))
    moves = collectives(step, mlp_params(), tx.init(mlp_params()), put(BATCH, mesh, P("data")))
    assert sum(move.elements for move in moves if not move.in_branch) >= WEIGHTS


@pytest.mark.parametrize(("shape", "specs"), [((4,), P()), ((2, 2), TENSOR_PARALLEL)])
@pytest.mark.sweep
def test_value_and_grad_joins_outputs_state_and_keys_over_replicas(shape, specs):
    def loss_fn(params, batch, state, key):
        noise = lambda key: jax.random.uniform(key, (len(batch["x"]),))
        aux = batch["x"], count_tokens(batch), batch["y"].max(), noise(key), noise(state["key"])
        mean = (batch["x"][..., 0] * batch["mask"]).sum() / count_tokens(batch)
        state = {**state, "calls": state["calls"] + 1, "mean": mean}
        return token_loss(params, batch), (aux, state)

    mesh, key = make_mesh(*shape), jax.random.key(0)
    grad_fn = jaxaccum.value_and_grad(
        loss_fn,
        microbatch_size=24,
        weight_fn=count_tokens,
        has_aux=True,
        aux_reduction=("concat", "sum", "max", "concat", "concat"),
        has_state=True,
        mesh=mesh,
    )
    batch = token_batch(24, empty=range(12))
    start = {"calls": 0, "mean": 0.0, "key": key, "constant": jnp.float32(0.1)}
    (loss, (aux, state)), grads = jax.jit(grad_fn)(
        put(mlp_params(), mesh, specs), batch, start, key
    )
    reference = jax.value_and_grad(loss_fn, has_aux=True)(mlp_params(), batch, start, key)
    (want_loss, (want_aux, want_state)), want_grads = reference
    assert_close((loss, aux[:3], state, grads), (want_loss, want_aux[:3], want_state, want_grads))
    assert len(np.unique(aux[3])) == len(np.unique(aux[4])) == 24
    assert state["constant"] == start["constant"]
    assert_replicas_identical((loss, state, grads))


def test_statistics_are_per_shard_unless_averaged_and_keys_differ():
    def local(_, x, y, key):
        return x.mean(), jax.lax.pmean(y.mean(), "data"), jax.random.uniform(key)

    x = jnp.arange(8.0)
    mapped = per_replica(local, make_mesh(4), batch_argnums=(1, 2))
    own, shared, noise = mapped(None, x, x, jax.random.key(0))
    assert own.tolist() == [0.5, 2.5, 4.5, 6.5] and shared.tolist() == [3.5] * 4
    assert len(set(noise.tolist())) == 4


@pytest.mark.slow
def test_a_collective_in_the_loss_is_safe_when_one_shard_is_padding():
    def loss_fn(params, batch, average):
        centre = average(jnp.tanh(params["b1"] + batch["x"][..., :1]).mean())
        return (batch["mask"] * (batch["y"][..., 0] - centre) ** 2).sum() / count_tokens(batch)

    batch = token_batch(8, empty=[0])
    synced = functools.partial(loss_fn, average=lambda x: jax.lax.pmean(x, "data"))
    grad_fn = jaxaccum.value_and_grad(
        synced, microbatch_size=8, weight_fn=count_tokens, mesh=make_mesh(4)
    )
    assert_close(
        grad_fn(mlp_params(), batch), jax.value_and_grad(loss_fn)(mlp_params(), batch, lambda x: x)
    )
    assert np.isfinite(grad_fn(mlp_params(), token_batch(8, empty=[0, 1]))[0])


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.sweep
def test_axis_name_inside_a_users_shard_map(check_vma):
    mesh = make_mesh(4)
    tx = GradientAccumulation(MOMENTUM, 3, clip_norm=99, loss_scale=8, axis_name="data")
    grad_fn = jaxaccum.value_and_grad(
        token_loss, microbatch_size=2, weight_fn=count_tokens, axis_name="data"
    )

    def window(params, batch):
        def step(carry, microbatch):
            params, state = carry
            own = jax.tree.map(lambda x: compat.vary(x, compat.varying_axes(batch["x"])), params)
            grads, loss, tokens = local_gradients(own, microbatch, state)
            return apply(tx, params, state, grads, weight=tokens, value=loss), None

        stacked = jax.tree.map(lambda x: x.reshape(3, -1, *x.shape[1:]), batch)
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), stacked)
        return params, jaxaccum.report(state)

    options = {"mesh": mesh, "in_specs": (P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    mapped = jax.jit(jax.shard_map(window, **options))
    params, report = mapped(mlp_params(), BATCH)
    whole = jax.value_and_grad(token_loss)(mlp_params(), BATCH)
    assert_close((params, report.value), (large_batch(MOMENTUM, mlp_params(), [BATCH]), whole[0]))
    assert_replicas_identical((params, report))
    large = [move for move in collectives(mapped, mlp_params(), BATCH) if move.elements > 8]
    assert len(large) == 1 and large[0].in_branch
    assert_close(jax.jit(jax.shard_map(grad_fn, **options))(mlp_params(), BATCH), whole)


def test_value_and_grad_inside_pmap():
    options = {"microbatch_size": 4, "weight_fn": count_tokens, "axis_name": "data"}
    grad_fn = jax.pmap(jaxaccum.value_and_grad(token_loss, **options), "data", in_axes=(None, 0))
    result = grad_fn(mlp_params(), jax.tree.map(lambda x: x.reshape(4, 6, *x.shape[1:]), BATCH))
    last = jax.tree.map(lambda x: np.asarray(x)[-1], result)
    assert_close(last, jax.value_and_grad(token_loss)(mlp_params(), BATCH))


@pytest.mark.parametrize(
    ("before", "after"), [(4, 4), (4, 2), (4, 1), (2, 4), (4, None), (None, 2)]
)
@pytest.mark.sweep
def test_a_mid_window_checkpoint_resumes_on_other_devices(before, after, tmp_path):
    def setup(count):
        mesh = count and make_mesh(count)
        tx = GradientAccumulation(MOMENTUM, 3, loss_scale=8, mesh=mesh)
        params = put(mlp_params(), mesh, P()) if mesh else mlp_params()
        return deferred_step(tx, mesh)[0] if mesh else token_step(tx), (params, tx.init(params))

    (step, fresh), (new_step, new_fresh), batches = setup(before), setup(after), split(BATCH, 4)
    saved = train(step, *fresh, batches[:4])
    jaxaccum.save_checkpoint(tmp_path, saved)
    unbroken = train(step, *saved, batches[4:])
    for restored in (
        jaxaccum.restore_checkpoint(tmp_path, new_fresh),
        jaxaccum.fold_replicas(saved, new_fresh),
    ):
        params, state = train(new_step, *restored, batches[4:])
        same = assert_identical if before == after else assert_close
        same((params, jaxaccum.report(state)), (unbroken[0], jaxaccum.report(unbroken[1])))


MESH, EXPLICIT_MESH, PARAMS = make_mesh(4), make_mesh(4, kind=EXPLICIT), mlp_params()
ON_MESH = GradientAccumulation(MOMENTUM, 2, mesh=MESH)
NAMED = GradientAccumulation(MOMENTUM, 2, axis_name="data")
SLICES = jax.tree.map(lambda x: jnp.stack([x] * 4), PARAMS)
grad = jax.grad(token_loss)


def over(mesh, size=4):
    return jaxaccum.value_and_grad(token_loss, microbatch_size=size, mesh=mesh)


def fsdp(mesh):
    return put(PARAMS, mesh, FSDP)


@jax.jit
@functools.partial(jax.shard_map, mesh=MESH, in_specs=(P(), P("data")), out_specs=P())
def reduced_twice(params, batch):
    return NAMED.update(grad(params, batch), NAMED.init(params))[0]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("FSDP", lambda: ON_MESH.init(fsdp(MESH))),
        ("FSDP", lambda: over(MESH)(fsdp(MESH), BATCH)),
        ("FSDP", lambda: jax.jit(per_replica(grad, EXPLICIT_MESH))(fsdp(EXPLICIT_MESH), BATCH)),
        ("not sharded over the Explicit", lambda: jax.jit(over(EXPLICIT_MESH))(PARAMS, BATCH)),
        ("not sharded over the Explicit", lambda: per_replica(grad, EXPLICIT_MESH)(PARAMS, BATCH)),
        ("cannot be split", lambda: per_replica(grad, MESH)(PARAMS, token_batch(6))),
        ("multiple of the 4 replicas", lambda: over(MESH, 6)),
        ("per_replica", lambda: ON_MESH.update(PARAMS, ON_MESH.init(PARAMS))),
        (
            "weight needs one row",
            lambda: ON_MESH.update(SLICES, ON_MESH.init(PARAMS), weight=jnp.ones(())),
        ),
        ("fold_replicas", lambda: ON_MESH.update(SLICES, NAMED.init(PARAMS))),
        ("not both", lambda: GradientAccumulation(MOMENTUM, 2, mesh=MESH, axis_name="data")),
        ("mesh_axis", lambda: GradientAccumulation(MOMENTUM, 2, mesh=MESH, mesh_axis="batch")),
        ("use mesh= instead", lambda: NAMED.update(PARAMS, NAMED.init(PARAMS))),
        ("already summed", lambda: reduced_twice(PARAMS, BATCH)),
    ],
)
@pytest.mark.sweep
def test_traps_are_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_stacked_old_keys_differ_between_replicas_and_microbatches():
    keys, x = jax.random.split(jax.random.PRNGKey(0), 3), jnp.zeros(8)
    noise = lambda keys: jax.vmap(jax.random.uniform)(keys)[None]
    mapped = per_replica(lambda _, x, keys: noise(keys), MESH)
    assert len(np.unique(mapped(None, x, keys))) == 4 * 3
    options = {"microbatch_size": 4, "has_aux": True, "aux_reduction": "concat", "mesh": MESH}
    grad_fn = jaxaccum.value_and_grad(lambda w, x, keys: (w, noise(keys)), **options)
    assert len(np.unique(grad_fn(1.0, x, keys)[0][1])) == 8 * 3


@pytest.mark.slow
def test_mesh_with_a_model_axis_that_shards_the_embedding_convolution_and_scan():
    mesh, last = make_mesh(2, 2), P(None, None, "model")
    params = put(rich_params(), mesh, {"table": P("model"), "kernel": last, "blocks": last})
    tx = GradientAccumulation(MOMENTUM, 3, mesh=mesh)
    result, state = train(
        deferred_step(tx, mesh, rich_loss)[0], params, tx.init(params), split(BATCH, 8)
    )
    assert_close(result, large_batch(MOMENTUM, rich_params(), [BATCH], rich_loss))
    assert_same_sharding(state.buffer, tx.init(params).buffer)
    grad_fn = jaxaccum.value_and_grad(
        rich_loss, microbatch_size=10, weight_fn=count_tokens, mesh=mesh
    )
    assert_close(
        jax.jit(grad_fn)(params, BATCH), jax.value_and_grad(rich_loss)(rich_params(), BATCH)
    )
