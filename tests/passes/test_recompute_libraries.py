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


TEXT = {"token_ids": IDS, "padding_mask": IS_REAL}
SIZES = {"num_layers": 2, "hidden_dim": 8, "intermediate_dim": 16, "dropout": 0.2}
SIZES |= {"vocabulary_size": WORDS}
GROUPED = {"num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 2}
IMAGES = np.float32(rng.normal(size=(2, 32, 32, 3)))
HUB = {
    "GPT-2": lambda hub: (
        hub.GPT2CausalLM(hub.GPT2Backbone(num_heads=2, max_sequence_length=80, **SIZES)),
        TEXT,
    ),
    "Qwen3": lambda hub: (hub.Qwen3CausalLM(hub.Qwen3Backbone(**GROUPED, **SIZES)), TEXT),
    "Gemma": lambda hub: (
        hub.GemmaCausalLM(hub.GemmaBackbone(**GROUPED, **SIZES, attention_logit_soft_cap=30.0)),
        TEXT,
    ),
    "BERT": lambda hub: (
        hub.BertBackbone(num_heads=2, max_sequence_length=80, **SIZES),
        {**TEXT, "segment_ids": 0 * IDS},
    ),
    "T5": lambda hub: (
        hub.T5Backbone(num_heads=2, **SIZES),
        {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in TEXT.items()},
    ),
    "ViT": lambda hub: (
        hub.ViTBackbone((32, 32, 3), 4, 2, 3, 6, 8, attention_dropout=0.2),
        IMAGES,
    ),
}


def stateless_loss(model, inputs):
    others = [variable.value for variable in model.non_trainable_variables]

    def loss_fn(params):
        outputs, state = model.stateless_call(params, others, inputs, training=True)
        outputs = jax.tree.leaves(outputs)
        return sum(jnp.sin(jax.nn.log_softmax(x)[..., 0]).sum() for x in outputs), state

    return loss_fn, [variable.value for variable in model.trainable_variables]


@pytest.mark.parametrize("name", HUB)
@pytest.mark.sweep
@pytest.mark.library
def test_a_model_of_keras_hub(name):
    # Gemma looks for rows that are all masked, in a reduction that XLA does without the mask.
    most = 2 * TOKENS**2 - (name != "Gemma")
    assert_lean_and_same(*stateless_loss(*HUB[name](optional("keras_hub").models)), most)


@pytest.mark.slow
@pytest.mark.library
def test_a_residual_network_with_batch_norm():
    hub = optional("keras_hub").models
    model = hub.ResNetBackbone([64], [3], [64], [4], [1], "basic_block")
    loss_fn, params = stateless_loss(model, IMAGES[:, :24, :24])
    losses = recompute(loss_fn, tile_bytes=TILE // 2), loss_fn
    new, old = (jax.jit(jax.value_and_grad(fn, has_aux=True))(params) for fn in losses)
    assert relative_error(new, old) < 1e-4
    kept = lambda fn: jax.eval_shape(lambda x: jax.vjp(fn, x, has_aux=True)[1], params)
    new, old = (sum(x.size for x in jax.tree.leaves(kept(fn))) for fn in losses)
    weights = sum(x.size for x in jax.tree.leaves(params))  # Both keep those.
    assert new - weights < (old - weights) / 3
