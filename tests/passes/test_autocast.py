"""`autocast`, checked on the lowered program and against float32."""

import functools
import gc
import inspect
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, assert_identical, relative_error, skip_unless_devices, x64
from jax.experimental import xla_metadata
from models import EquinoxNet, LinenNet, NnxNet

import jaxaccum
from jaxaccum import Engine, autocast, full_precision, linear_cross_entropy
from jaxaccum.jaxpr import primitives

HALVES = {"f16": jnp.float16, "bf16": jnp.bfloat16}
rng = np.random.default_rng(0)
W, X = (jnp.float32(rng.normal(size=shape) / 2) for shape in [(4, 4), (8, 4)])
MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))


def operand_types(fn, *args, ops="dot_general|convolution"):
    """The floating-point element types that such operations take in the lowered program."""
    text = jax.jit(fn).lower(*args).as_text()
    lines = re.findall(rf"stablehlo\.(?:{ops})\b.*", text)
    signatures = [line.rsplit(" : ", 1)[-1].split("->")[0] for line in lines]
    return set(re.findall(r"[x<](b?f\d+)>", " ".join(signatures)))


def assert_mixed(loss_fn, half, *args):
    reference, grad_fn = (jax.value_and_grad(f) for f in (loss_fn, autocast(loss_fn, HALVES[half])))
    assert operand_types(grad_fn, *args) == {half}
    sensitive = "reduce|log|rsqrt|sqrt|exponential|divide|tanh|logistic|multiply"
    assert operand_types(grad_fn, *args, ops=sensitive) == {"f32"}
    result = jax.jit(grad_fn)(*args)
    assert {x.dtype for x in jax.tree.leaves(result)} == {np.dtype("float32")}
    assert 0 < relative_error(result, jax.jit(reference)(*args)) < 8 * jnp.finfo(HALVES[half]).eps


@jax.custom_jvp
def doubled_jvp(x, w):
    return x @ w


doubled_jvp.defjvp(lambda p, t: (doubled_jvp(*p), 2 * (t[0] @ p[1] + p[0] @ t[1])))


@jax.custom_vjp
def doubled_vjp(x, w):
    return x @ w


doubled_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (2 * g @ r[1].T, 2 * r[0].T @ g))


lean_vjp = jax.custom_vjp(lambda x, w: x @ w)
lean_vjp.defvjp(
    lambda x, w: (x @ w, (x, w, w @ w)),
    lambda r, g: (g @ r[2].T, r[0].T @ g),
    optimize_remat=True,
)


def layer(x, w):
    return jnp.tanh(x @ w)


def attention(x, w):
    heads = (x @ w).reshape(1, 8, 2, 2)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)


def convolution(x, w):
    return jax.lax.conv(x[None, None], w[None, None], (1, 1), "SAME")


BODIES = {
    "jit": jax.jit(layer),
    "scan": lambda x, w: jax.lax.scan(lambda h, w: (layer(h, w), None), x, jnp.stack([w, w]))[0],
    "cond": lambda x, w: jax.lax.cond(x.sum() > 0, layer, lambda x, w: -x @ w, x, w),
    "checkpoint": jax.checkpoint(lambda x, w: layer(layer(x, w), w)),
    "shard_map": jax.shard_map(
        layer, mesh=MESH, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")
    ),
    "sharded attention": jax.shard_map(
        lambda x, w: attention(jnp.tile(layer(x, w), (2, 1)), w),
        mesh=MESH,
        in_specs=(jax.P("data"), jax.P()),
        out_specs=jax.P("data"),
    ),
    "vmap": jax.vmap(layer, (0, None)),
    "attention": attention,
    "convolution": convolution,
    "custom_jvp": doubled_jvp,
    "custom_vjp": doubled_vjp,
    "optimize_remat": lean_vjp,
    "optimize_remat in a checkpoint": jax.checkpoint(lambda x, w: jnp.sin(lean_vjp(x, w))),
    "gated": lambda x, w: (jax.nn.silu(x @ w + w[0]) * (x @ w.T)) @ w,
    "gelu": lambda x, w: jax.nn.gelu(x @ w + w[0], approximate=False) @ w,
    "norm": lambda x, w: jax.nn.standardize(x @ w) @ w,
    "softmax": lambda x, w: jax.nn.softmax(x @ w) @ w,
    "cross_entropy": lambda x, w: optax.softmax_cross_entropy(x @ w, jax.nn.softmax(x)),
}


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sweep
def test_products_are_half_and_the_rest_is_float32(name, half):
    if name == "sharded attention":
        skip_unless_devices(2)
    assert_mixed(lambda w, x: jnp.mean(BODIES[name](x, w) ** 2), half, W, X)


def closed_call(x, w):
    """JAX makes one where it drops the residuals of such a rule."""
    jaxpr = jax.make_jaxpr(lambda x, w: jax.vjp(lean_vjp, x, w)[0])(x, w)
    dropped, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr.jaxpr, [True], instantiate=True)
    assert {"closed_call", "eval_jaxpr"} & {eqn.primitive.name for eqn in dropped.eqns}
    return jax.core.eval_jaxpr(dropped, jaxpr.consts, x, w)[0]


own_vmap = jax.custom_batching.custom_vmap(layer)
own_vmap.def_vmap(lambda size, is_batched, x, w: (layer(x, w), True))


# JAX 0.7 has no such call.
tagged = getattr(xla_metadata, "xla_metadata_call", lambda fn, tag: fn)(layer, tag="mine")


@pytest.mark.parametrize("fn", [closed_call, own_vmap, jax.lax.composite(layer, "my.own"), tagged])
def test_calls_of_other_kinds(fn):
    half = jax.vmap(autocast(fn, jnp.float16), (0, None))
    assert operand_types(autocast(fn, jnp.float16), X, W) == {"f16"}
    if fn is own_vmap:
        assert operand_types(half, X, W) == {"f16"}
    assert_close(autocast(fn, jnp.float16)(X, W), fn(X, W), 5e-3)


def test_the_table_has_every_primitive_with_a_body():
    def takes_a_body(fn, depth=3):
        cells = (x.cell_contents for x in getattr(fn, "__closure__", None) or ())
        names = " ".join(inspect.signature(fn).parameters) if inspect.isroutine(fn) else ""
        return re.search(r"jaxpr|\b(branches|call)\b", names) or (
            depth and any(takes_a_body(x, depth - 1) for x in cells if inspect.isfunction(x))
        )

    known = (x for x in gc.get_objects() if issubclass(type(x), jax.extend.core.Primitive))
    found = {x.name for x in known if takes_a_body(x.impl) or takes_a_body(x.abstract_eval)}
    assert {"scan", "composite"} <= found <= primitives.WITH_BODIES | primitives.NEVER_ENTERED


def test_while_loop():
    def fn(x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, layer(c[1], W)), (0, x))

    assert operand_types(autocast(fn, jnp.float16), X) == {"f16"}
    assert_close(autocast(fn, jnp.float16)(X), fn(X), 5e-3)


def test_inside_vmap_and_shard_map_and_under_a_second_derivative():
    half = autocast(layer, jnp.float16)
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    for fn in jax.vmap(half, (0, None)), jax.shard_map(half, mesh=MESH, **specs):
        assert operand_types(jax.grad(lambda w, fn=fn: fn(X, w).sum()), W) == {"f16"}
    assert operand_types(jax.hessian(lambda w: half(X, w).sum()), W) == {"f16"}


def test_eager_equals_jit_and_compiles_a_body_only_once(caplog):
    fn = autocast(BODIES["jit"], jnp.float16)
    first = fn(X, W)
    with jax.log_compiles():
        fn(X, W)
    assert "Compiling" not in caplog.text
    assert_close(first, jax.jit(fn)(X, W), 1e-3)


def test_what_is_not_float32_passes_through():
    @autocast(dtype=jnp.bfloat16)
    def fn(counts, key, *, name, repeat):
        """Documented."""
        return counts @ counts, jax.random.split(key, repeat), name, None

    counts, key = jnp.array([[1001]]), jax.random.key(0)
    product, keys, *others = fn(counts, key, name="text", repeat=3)
    assert_identical((product, keys), (counts * counts, jax.random.split(key, 3)))
    assert others == ["text", None] and fn.__doc__ == "Documented."
    with x64():
        wide = jnp.asarray(W, jnp.float64)
        assert operand_types(autocast(layer, jnp.float16), wide, wide) == {"f64"}


@pytest.mark.parametrize(
    "fn",
    [
        full_precision(BODIES["gated"]),
        full_precision(BODIES["scan"]),
        jax.jit(full_precision(layer)),
        functools.partial(jnp.matmul, precision="highest"),
        lambda x, w: jnp.linalg.solve(w, x.T),
        lambda x, w: jnp.fft.fft(x * w[0]).real,
        lambda x, w: jnp.vdot(x - w[0], x - w[0]),
        lambda x, w: jnp.einsum("bi,bi->b", x, x * w[0]),
    ],
)
@pytest.mark.sweep
def test_left_in_full_precision(fn):
    grad_of = lambda fn: jax.jit(jax.value_and_grad(lambda w: fn(X, w).sum()))
    assert "f16" not in grad_of(autocast(fn, jnp.float16)).lower(W).as_text()
    assert_close(grad_of(autocast(fn, jnp.float16))(W), grad_of(fn)(W), 1e-6)


@pytest.mark.parametrize("name", ["gated", "attention"])
def test_the_other_half_type_is_converted(name):
    grad_of = lambda fn: jax.grad(lambda w, x: fn(x, w).astype(jnp.float32).sum())
    arrays = W.astype(jnp.bfloat16), X.astype(jnp.bfloat16)
    grad_fn = grad_of(autocast(BODIES[name], jnp.float16))
    assert operand_types(grad_fn, *arrays) == {"f16"}
    found = jax.jit(grad_fn)(*arrays)
    assert found.dtype == jnp.bfloat16
    assert relative_error(found, jax.jit(grad_of(BODIES[name]))(W, X)) < 0.03


def test_of_two_nested_autocasts_the_inner_one_decides():
    inner = autocast(attention, jnp.bfloat16)
    assert operand_types(autocast(inner, jnp.float16), X, W) == {"bf16"}


def test_a_ragged_product():
    loss_fn = lambda w: jnp.sum(jax.lax.ragged_dot(X, w, jnp.array([3, 5])) ** 2)
    experts = jnp.stack([W, W.T])
    half, full = (jax.jit(jax.grad(f)) for f in (autocast(loss_fn, "float16"), loss_fn))
    assert operand_types(half, experts) == {"f16"}
    assert 0 < relative_error(half(experts), full(experts)) < 3e-3


@pytest.mark.slow
def test_the_cross_entropys_products_follow_autocast_unless_it_has_a_dtype():
    def loss_fn(w, **options):
        return linear_cross_entropy(300 * X, 300 * w, jnp.arange(8) % 4, **options)

    half = jax.value_and_grad(autocast(loss_fn, jnp.float16))
    assert operand_types(half, W) == {"f16"}  # The logits would overflow that.
    assert relative_error(jax.jit(half)(W), jax.jit(jax.value_and_grad(loss_fn))(W)) < 2e-3
    own = autocast(functools.partial(loss_fn, dtype=jnp.float32), jnp.float16)
    assert operand_types(jax.grad(own), W) == {"f32"}


def test_in_the_engine_only_the_cross_entropy_of_the_criterion_is_cast():
    def types(criterion):
        engine = Engine(lambda w, x: (x, w), optax.sgd(1.0), criterion, autocast=jnp.float16)
        return operand_types(engine.train_step, engine.init(W), (X, jnp.arange(8) % 4))

    assert types(linear_cross_entropy) == {"f16"}
    assert types(lambda x, w, labels: jnp.mean(x @ w)) == {"f32"}


def test_a_full_precision_region_ends():
    fn = autocast(lambda x: layer(full_precision(layer)(x, W), W), jnp.float16)
    assert operand_types(fn, X) == {"f16", "f32"}


@pytest.mark.parametrize(
    "middle",
    [
        jax.nn.gelu,
        jax.nn.standardize,
        lambda h: h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True)),
        lambda h: jax.nn.softmax(jnp.where(h > 1e9, h, -1e30)),
        lambda h: (h * 1e4) * (h[::-1] * 1e-9),
    ],
)
@pytest.mark.sweep
def test_large_activations_do_not_overflow_float16(middle):
    loss_fn = lambda w: jnp.mean(middle((1000 * X) @ w) @ w)
    half, full = (
        jax.jit(jax.value_and_grad(f))(W) for f in (autocast(loss_fn, "float16"), loss_fn)
    )
    assert relative_error(half, full) < 0.02


def test_less_is_kept_for_the_backward_pass():
    def residual_bytes(fn):
        pullback = jax.eval_shape(lambda w: jax.vjp(fn, w)[1], W)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))

    fn = lambda w: (jax.nn.gelu(jnp.tile(X, (100, 1)) @ w) @ w).sum()
    assert residual_bytes(autocast(fn, jnp.bfloat16)) < 0.7 * residual_bytes(fn)


@pytest.mark.parametrize("form", ["loss", "model", "method", "partial"])
@pytest.mark.sweep
def test_nnx_updates_statistics_and_streams_in_place(form):
    mean_square = lambda y: jnp.mean(y**2)
    wrap = lambda fn: autocast(fn, jnp.float16)
    plain = lambda model: mean_square(model(X))
    half = {
        "loss": wrap(plain),
        "model": lambda model: mean_square(wrap(model)(X)),
        "method": lambda model: mean_square(wrap(model.__call__)(X)),
        "partial": lambda model: wrap(functools.partial(plain, model))(),
    }[form]

    def two_steps(loss_fn):
        model, step = NnxNet(), nnx.jit(nnx.value_and_grad(loss_fn))
        return step(model), step(model), nnx.state(model, nnx.BatchStat), loss_fn(model)

    results = two_steps(half)
    assert results[0][0] != results[1][0]
    assert 0 < relative_error(results, two_steps(plain)) < 5e-3


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("library", ["nnx", "linen", "equinox"])
@pytest.mark.sweep
def test_models_with_dropout_and_batchnorm(library, half):
    key = jax.random.key(0)
    fresh = lambda state: jax.tree.map(jnp.copy, state)
    if library == "nnx":
        graphdef, params, rest = nnx.split(NnxNet(), nnx.Param, ...)
        forward = lambda p, x: nnx.merge(graphdef, p, fresh(rest))(x)
    elif library == "linen":
        variables = LinenNet().init(key, X, False)
        params = variables["params"]
        options = {"rngs": {"dropout": key}, "mutable": "batch_stats"}
        forward = lambda p, x: LinenNet().apply({**variables, "params": p}, x, True, **options)[0]
    else:
        model, state = eqx.nn.make_with_state(EquinoxNet)()
        params, static = eqx.partition(model, eqx.is_inexact_array)
        row = lambda p, x, key: eqx.combine(p, static)(x, fresh(state), key=key)[0]
        rows = jax.vmap(row, (None, 0, 0), axis_name="batch")
        forward = lambda p, x: rows(p, x, jax.random.split(key, len(x)))
    assert_mixed(lambda p, x: jnp.mean(forward(p, x) ** 2), half, params, X)


def test_bad_arguments():
    for dtype in jnp.float32, jnp.int8, "halfish", None:
        with pytest.raises(ValueError, match="dtype must be float16 or bfloat16"):
            autocast(layer, dtype)
    with pytest.raises(TypeError, match=r"@autocast\(dtype="):
        autocast(jnp.float16)
    with pytest.raises(TypeError, match="fn must be a function"):
        autocast(3, jnp.float16)


def test_a_product_of_half_operands_with_a_float32_result_is_half_backwards_too():
    def loss_fn(w, x):
        return jnp.dot(x, w, preferred_element_type=jnp.float32).sum()

    w, x = jnp.full((4, 4), 300, jnp.float16), jnp.full((2, 4), 300, jnp.float16)
    grad_fn = jax.jit(jax.value_and_grad(autocast(loss_fn, jnp.float16), (0, 1)))
    lines = grad_fn.lower(w, x).as_text().splitlines()
    operands = [line.split(" : ")[-1].split("->")[0] for line in lines if "dot_general" in line]
    assert len(operands) == 3 and not any("f32" in types for types in operands)
    assert grad_fn(w, x)[0] == 32 * 300**2  # The forward result is beyond float16.


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"])
def test_under_jaxs_coming_defaults(flag):
    if not hasattr(jax.config, flag):
        pytest.skip("This JAX has no such flag.")

    def loss_fn(w):
        hidden = jax.checkpoint(lambda w: jax.nn.relu(jax.nn.gelu(w @ w) @ w))(w)
        return jaxaccum.linear_cross_entropy(hidden, w, jnp.arange(4))

    w, before = jnp.eye(4) + 0.25, getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        lowered = jax.jit(jax.grad(autocast(loss_fn, jnp.float16))).lower(w)
        assert getattr(jax.config, flag)
    finally:
        jax.config.update(flag, before)
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products and all("f16>, tensor<4x4xf16>) ->" in line for line in products)
    assert_close(lowered.compile()(w), jax.grad(loss_fn)(w), 0.02)
