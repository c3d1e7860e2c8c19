"""Replays of what MindSpore and PyTorch recorded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, as_arrays, assert_close, load_trace, trace_names

import jaxaccum


def mindspore_optimizer(name, learning_rate, **options):
    if name in ("SGD", "Momentum"):
        rates = jnp.atleast_1d(jnp.asarray(learning_rate))
        schedule = lambda count: rates[jnp.minimum(count, len(rates) - 1)]
        nesterov = options.get("nesterov", options.get("use_nesterov"))
        return optax.chain(
            optax.add_decayed_weights(options.get("weight_decay", 0.0)),
            optax.sgd(schedule, options["momentum"] or None, nesterov),
        )
    b1, b2 = options["beta1"], options["beta2"]
    # MindSpore adds eps before the bias correction, which its AdamWeightDecay leaves out.
    root = lambda count: jnp.sqrt(1 - b2 ** (count + 1))
    eps = lambda count: options["eps"] / root(count)
    if name == "Adam":
        return optax.inject_hyperparams(optax.adam)(learning_rate, b1, b2, eps=eps)
    return optax.chain(
        optax.inject_hyperparams(optax.scale_by_adam)(b1, b2, eps=eps),
        optax.scale_by_schedule(lambda count: (1 - b1 ** (count + 1)) / root(count)),
        optax.add_decayed_weights(options["weight_decay"]),
        optax.scale(-learning_rate),
    )


@pytest.mark.parametrize("name", trace_names("mindspore"))
@pytest.mark.sweep
def test_mindspore(name):
    trace = load_trace(name)
    steps = trace["config"]["n"]
    tx = jaxaccum.GradientAccumulation(mindspore_optimizer(**trace["config"]["optimizer"]), steps)
    params = as_arrays(trace["init_params"])
    state, step = tx.init(params), jax.jit(functools.partial(apply, tx))
    for grads, expected in zip(trace["grads"], trace["steps"], strict=True):
        params, state = step(params, state, as_arrays(grads))
        assert_close(params, as_arrays(expected["params"]))
        assert state.micro_step == expected["counter"]
        if steps == 1:
            assert state.buffer is None
        else:
            assert_close(state.buffer, as_arrays(expected["buffer"]), 1e-6)


@pytest.mark.parametrize("name", trace_names("torch_scaler"))
@pytest.mark.sweep
def test_torch_grad_scaler(name):
    trace = load_trace(name)
    config = trace["config"]
    options, decay, steps = dict(config["optimizer"]), config["step_lr"], config["n"]
    options["learning_rate"] = optax.exponential_decay(
        options["learning_rate"], decay["step_size"], decay["gamma"], staircase=True
    )
    tx = jaxaccum.GradientAccumulation(
        getattr(optax, options.pop("name"))(**options),
        steps,
        clip_norm=config["max_norm"],
        loss_scale=jaxaccum.DynamicLossScale(**config["scaler"], min_scale=2.0**-20),
    )

    @jax.jit
    def step(params, state, grads):
        scaled = jax.tree.map(lambda grad: jaxaccum.scale_loss(grad, state), grads)
        return apply(tx, params, state, scaled)

    params = as_arrays(trace["init_params"])
    state, grads = tx.init(params), iter(trace["grads"])
    for expected in trace["windows"]:
        for _ in range(steps):
            params, state = step(params, state, as_arrays(next(grads)))
        report = jaxaccum.report(state)
        assert (report.skipped, report.updated) == (expected["skipped"], not expected["skipped"])
        assert state.good_windows == expected["growth_tracker"]
        np.testing.assert_allclose(report.loss_scale, expected["scale"], rtol=1e-6)
        assert_close(params, as_arrays(expected["params"]))
        if not expected["skipped"] and expected["grad_norm"] is not None:
            assert_close(report.grad_norm, expected["grad_norm"])
