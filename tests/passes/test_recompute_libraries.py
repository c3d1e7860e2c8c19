"""`recompute` on models that others have written, unedited."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, largest_array, optional, relative_error
from models import NnxNet

from jaxaccum import recompute

TOKENS, WORDS, TILE = 67, 101, 8000
rng = np.random.default_rng(0)
X, MEMORY = (np.float32(rng.normal(size=(2, n, 8))) for n in (TOKENS, TOKENS + 6))
IDS, KEY = rng.integers(1, WORDS, size=(2, TOKENS)), jax.random.key(0)
IS_REAL = np.arange(TOKENS) < np.array([[TOKENS], [40]])


def assert_lean_and_same(loss_fn, params, most=2 * TOKENS**2 - 1, tile_bytes=TILE):
    """`loss_fn` returns its new state too."""
    losses = recompute(loss_fn, tile_bytes=tile_bytes), loss_fn
    new, old = (jax.value_and_grad(fn, has_aux=True) for fn in losses)
    (found, grads), (expected, true_grads) = jax.jit(new)(params), jax.jit(old)(params)
    assert_close(found, expected, 1e-4)
    assert relative_error(grads, true_grads) < 1e-4
    assert largest_array(new, params) <= most < largest_array(old, params)


ATTENTIONS = {
    "grouped and causal": {"is_causal": True},
    "windowed": {"local_window_size": (9, 3)},
    "of unequal lengths": {"key_value_seq_lengths": jnp.int32([TOKENS, 40])},
}


@pytest.mark.parametrize("kind", ATTENTIONS)
@pytest.mark.sweep
def test_the_attention_of_jax(kind):
    def loss_fn(x):
        queries, keys = x.reshape(2, TOKENS, 4, 2), x[..., :4].reshape(2, TOKENS, 2, 2)
        return jnp.sin(
            jax.nn.dot_product_attention(queries, keys, keys, **ATTENTIONS[kind])
        ).sum(), ()

    assert_lean_and_same(loss_fn, X, most=TOKENS**2 - 1)


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.sweep
def test_linens_cross_attention_with_dropout(broadcast):
    model = nn.MultiHeadDotProductAttention(
        2, dropout_rate=0.3, broadcast_dropout=broadcast, deterministic=False
    )

    def loss_fn(variables):
        mask = nn.make_attention_mask(IS_REAL, MEMORY[..., 0] > -1)
        return jnp.sin(model.apply(variables, X, MEMORY, mask=mask, rngs=KEY)).sum(), ()

    assert_lean_and_same(loss_fn, model.init({"params": KEY, "dropout": KEY}, X, MEMORY))


def test_nnx_statistics_and_random_streams_move_once():
    def loss_fn(net, attention):
        x = attention(X[..., :4], mask=nnx.make_causal_mask(IDS), decode=False)
        return jnp.sin(net(x)).sum()

    def trained(loss_fn):
        rngs = nnx.Rngs(0, dropout=1)
        models = (
            NnxNet(),
            nnx.MultiHeadAttention(2, 4, dropout_rate=0.3, deterministic=False, rngs=rngs),
        )
        grad_fn = nnx.jit(nnx.value_and_grad(loss_fn, argnums=(0, 1)))
        return [grad_fn(*models) for _ in range(2)], nnx.state(models)

    assert_close(trained(recompute(loss_fn, tile_bytes=TILE)), trained(loss_fn), 1e-4)


@pytest.mark.slow
def test_equinox_attention_with_a_key_for_each_row():
    params, static = eqx.partition(
        eqx.nn.MultiheadAttention(2, 8, dropout_p=0.3, key=KEY), eqx.is_array
    )

    def loss_fn(params):
        model, mask = eqx.combine(params, static), jnp.tri(TOKENS, dtype=bool)
        attend = lambda x, key: model(x, x, x, mask, key=key)
        return jnp.sin(jax.vmap(attend)(X, jax.random.split(KEY))).sum(), ()

    assert_lean_and_same(loss_fn, params)


SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8, "vocab_size": WORDS}
SIZES |= {"intermediate_size": 16}
IMAGES = np.float32(rng.normal(size=(2, 32, 32, 3)))
OF_TRANSFORMERS = {
    "bert": (SIZES, {"input_ids": IDS}),
    "vit": (
        SIZES | {"image_size": 32, "patch_size": 4, "num_attention_heads": 4},
        {"pixel_values": IMAGES.transpose(0, 3, 1, 2)},
    ),
}


@pytest.mark.parametrize("name", OF_TRANSFORMERS)
@pytest.mark.slow
@pytest.mark.library
def test_an_encoder_of_transformers(name):
    torch, torchax, transformers = map(optional, ("torch", "torchax", "transformers"))
    sizes, inputs = OF_TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    module = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    arrays = {key: jnp.asarray(x.detach().numpy()) for key, x in tensors.items()}
    params = {key: arrays[key] for key, _ in module.named_parameters()}

    def loss_fn(params):
        with (env := torchax.default_env()):
            weights, given = env.j2t_iso((arrays | params, jax.tree.map(jnp.asarray, inputs)))
            hidden = torch.func.functional_call(module, weights, kwargs=given).last_hidden_state
        return jnp.sin(env.t2j_iso(hidden)).sum(), ()

    assert_lean_and_same(loss_fn, params)


class ResidualNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        normed = lambda x: nn.BatchNorm(False)(nn.Conv(64, (3, 3), use_bias=False)(x))
        x = normed(x)
        for _ in range(4):
            x = nn.relu(x + normed(nn.relu(normed(x))))
        return x


@pytest.mark.slow
def test_a_residual_network_with_batch_norm():
    model, images = ResidualNetwork(), IMAGES[:, :12, :12]
    variables = model.init(KEY, images)
    params = variables["params"]

    def loss_fn(params):
        x, state = model.apply(variables | {"params": params}, images, mutable="batch_stats")
        return jnp.sin(x).sum(), state

    losses = recompute(loss_fn, tile_bytes=TILE // 2), loss_fn
    new, old = (jax.jit(jax.value_and_grad(fn, has_aux=True))(params) for fn in losses)
    assert relative_error(new, old) < 1e-4
    kept = lambda fn: jax.eval_shape(lambda x: jax.vjp(fn, x, has_aux=True)[1], params)
    new, old = (sum(x.size for x in jax.tree.leaves(kept(fn))) for fn in losses)
    weights = sum(x.size for x in jax.tree.leaves(params))  # Both keep those.
    assert new - weights < (old - weights) / 3
