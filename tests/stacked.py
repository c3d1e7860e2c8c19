"""A model of many scanned layers, whose whole gradient would show in the compiled memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxaccum

LAYERS, WIDTH = 32, 32
_rng = np.random.default_rng(0)
PARAMS = {
    "embedding": jnp.asarray(_rng.normal(size=(24, WIDTH)), jnp.float32),
    "stack": jnp.asarray(_rng.normal(size=(LAYERS, WIDTH, WIDTH)) / 40, jnp.float32),
}
SIZE = PARAMS["stack"].nbytes


def batches(count, rows=2):
    """Tokens, of which 0 is padding. The second batch is nothing else."""
    tokens = np.random.default_rng(1).integers(0, 24, (count, rows), np.int32)
    tokens[:, 0] |= 1
    tokens[1] = 0
    return list(tokens)


def blocks(h, stack):
    return jax.lax.scan(jax.checkpoint(lambda h, w: (h + jnp.tanh(h @ w), None)), h, stack)[0]


def loss_and_count(params, tokens):
    h = blocks(params["embedding"][tokens], params["stack"])
    losses = optax.softmax_cross_entropy_with_integer_labels(h @ params["embedding"].T / 8, tokens)
    return losses.mean(where=tokens != 0), jnp.sum(tokens != 0)


def step_of(tx, loss_fn=loss_and_count, treat=lambda grads: (grads, None), **keywords):
    """A user's step. `treat` gives the gradient for `update`, and something to log."""

    def step(params, state, tokens):
        def scaled(params):
            loss, count = loss_fn(params, tokens)
            return jaxaccum.scale_loss(loss, state), (loss, count)

        grads, (loss, count) = jax.grad(scaled, has_aux=True)(params)
        grads, logs = treat(grads)
        updates, state = tx.update(grads, state, params, weight=count, value=loss, **keywords)
        return optax.apply_updates(params, updates), state, logs

    return step


def run(step, params, state, batches):
    for tokens in batches:
        params, state, *_ = step(params, state, tokens)
    return params, state


def scratch(step, *args):
    """The temporary memory of a step that donates its first two arguments, in stacks."""
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes / SIZE


def holds_stack_gradient(step, *args):
    """Whether a loop in the traced step stacks up an array as large as all layers."""

    def equations(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for body in jaxaccum.jaxpr.graph.bodies_of(eqn):
                yield from equations(getattr(body, "jaxpr", body))

    def stacks(eqn):
        return eqn.outvars[jaxaccum.base.compat.scan_counts(eqn)[1] :]

    scans = (x for x in equations(jax.make_jaxpr(step)(*args)) if x.primitive.name == "scan")
    return any(var.aval.shape[-3:] == (LAYERS, WIDTH, WIDTH) for x in scans for var in stacks(x))
