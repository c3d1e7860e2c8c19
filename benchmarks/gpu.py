"""Trains the decoders on an NVIDIA GPU, and prints their times and peak memory."""

import argparse
import concurrent.futures
import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxaccum
from benchmarks import workloads
from benchmarks.decoders import Decoder, autocast_loss, count_tokens, engine_for, smollm2_1_7b
from benchmarks.harness import STEPS, Runner, race, table
from benchmarks.workloads import eight_bytes

GIB = 2**30
USABLE = 0.95  # Of a card. The rest is left to the runtime.
T4_BUDGET = USABLE * 14.56 * GIB
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
HALF = jnp.float16  # The only one that a T4 multiplies fast.
REFERENCE = Decoder(HALF)
LARGE = smollm2_1_7b(jnp.float32)  # It casts nothing itself.
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), workloads.ADAMW)


def random_params(model: Decoder) -> Any:
    def leaf(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        key = jax.random.key(sum(jax.tree_util.keystr(path).encode()))
        draw = jax.jit(lambda: (0.02 * jax.random.normal(key, like.shape)).astype(like.dtype))
        return jnp.ones(like.shape, like.dtype) if path[-1].key == "gains" else draw()

    return jax.tree.map_with_path(leaf, model.params)


def window(model: Decoder) -> list[Any]:
    """One row for each micro-step, of which between a half and all counts."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, model.vocabulary, (STEPS, 1, model.tokens + 1), np.int32)
    masks = np.arange(model.tokens) < rng.uniform(0.5, 1, (STEPS, 1, 1)) * model.tokens
    rows = zip(ids, masks.astype(np.float32))
    return jax.device_put([{"tokens": x[:, :-1], "labels": x[:, 1:], "mask": m} for x, m in rows])


def whole(batches: list[Any]) -> Any:
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *batches)


def stepping(step: Callable[..., Any], params: Any, state: Any, batches: list[Any]) -> Runner:
    """A runner that returns the parameters. It holds no second copy of them, or of the state."""
    jitted = jax.jit(step, donate_argnums=(0, 1))

    def run() -> Any:
        nonlocal params, state
        for batch in batches:
            params, state, _ = jitted(params, state, batch)
        return params

    return run


def with_optax(tx: Any, grad_fn: Callable[..., Any], model: Decoder, batches: list[Any]) -> Runner:
    def step(params: Any, state: Any, batch: Any) -> Any:
        loss, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = random_params(model)
    return stepping(step, params, tx.init(params), batches)


def multisteps(model: Decoder, loss_fn: Any) -> Runner:
    return with_optax(workloads.multisteps(), jax.value_and_grad(loss_fn), model, window(model))


def own_step(model: Decoder, loss_fn: Any, tx: Any = None, *, fused: bool = True) -> Runner:
    tx = tx or workloads.ours()

    def step(params: Any, state: Any, batch: Any) -> Any:
        scaled = lambda params: jaxaccum.scale_loss(loss_fn(params, batch), state)
        loss, grads = jax.value_and_grad(scaled)(params)
        updates, state = tx.update(grads, state, params, weight=count_tokens(batch))
        return optax.apply_updates(params, updates), state, loss

    params = random_params(model)
    return stepping(jaxaccum.fuse(step) if fused else step, params, tx.init(params), window(model))


def one_call(model: Decoder, *, ours: bool) -> Runner:
    if ours:
        grad_fn = jaxaccum.value_and_grad(
            model.tiled_loss, microbatch_size=1, weight_fn=count_tokens
        )
    else:
        grad_fn = optax.microbatch(jax.value_and_grad(model.tiled_loss), 1, microbatch_size=1)
    return with_optax(CLIPPED, grad_fn, model, [whole(window(model))])


def fit(model: Decoder, tx: Any = None, **options: Any) -> Runner:
    engine = engine_for(model, tx or workloads.ours(), **options)
    # From the host, because `init` copies what is on the device.
    state, batches = engine.init(jax.device_get(random_params(model))), window(model)

    def run() -> Any:
        nonlocal state
        state, _ = engine.fit(state, batches, progress=False)
        return state.params

    return run


def floor(model: Decoder) -> Runner:
    """The gradient and one add, and never an update."""

    def step(params: Any, total: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(model.tiled_loss)(params, batch)
        return params, optax.tree.add(total, grads), loss

    params = random_params(model)
    return stepping(step, params, optax.tree.zeros_like(params), window(model))


PEER = "MultiSteps, tiled loss"
WAYS: dict[str, Callable[[Decoder], Runner]] = {
    PEER: lambda model: multisteps(model, model.tiled_loss),
    "MultiSteps, plain loss": lambda model: multisteps(model, model.plain_loss),
    "A fused step, tiled loss": lambda model: own_step(model, model.tiled_loss),
    "A fused step, plain loss": lambda model: own_step(model, model.plain_loss),
    "An unfused step, plain loss": lambda model: own_step(model, model.plain_loss, fused=False),
    "fit, tiled loss": fit,
    "value_and_grad, tiled loss": functools.partial(one_call, ours=True),
    "optax.microbatch, tiled loss": functools.partial(one_call, ours=False),
    "The floor, tiled loss": floor,
}
LARGE_WAYS: dict[str, Callable[[Decoder], Runner]] = {
    "1.7B, a fused step": lambda model: own_step(model, autocast_loss(model, HALF), eight_bytes()),
    "1.7B, fit": lambda model: fit(model, eight_bytes(), autocast=HALF),
    "1.7B, MultiSteps in bfloat16": lambda model: multisteps(model, autocast_loss(model, HALF)),
}


def print_peak(name: str) -> None:
    """Runs two windows in this process. The peak includes compiling, which tunes kernels."""
    try:
        run = WAYS[name](REFERENCE) if name in WAYS else LARGE_WAYS[name](LARGE)
        run()
        jax.block_until_ready(run())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print("Out of memory")
    else:
        print(f"{jax.devices()[0].memory_stats()['peak_bytes_in_use'] / GIB:.2f}")


def memory() -> None:
    """Each way runs in a process of its own, which may take no more than a T4 would give it."""
    # JAX's fraction is of what CUDA reports, which is less than what nvidia-smi does.
    query = "import jax; print(jax.devices()[0].memory_stats()['bytes_limit'])"
    limit = int(subprocess.check_output([sys.executable, "-c", query]))
    card = limit / float(os.environ[FRACTION])
    env = {**os.environ, FRACTION: str(min(T4_BUDGET / card, USABLE))}

    def peak(name: str) -> list[str]:
        command = [sys.executable, "-m", "benchmarks.gpu", "--peak-of", name]
        return [name, subprocess.check_output(command, env=env, text=True).strip()]

    with concurrent.futures.ThreadPoolExecutor(max(int(card // (16 * GIB)), 1)) as pool:
        table(
            [f"Within {T4_BUDGET / GIB:.2f} GiB", "Peak GiB"], pool.map(peak, [*LARGE_WAYS, *WAYS])
        )


def speed() -> None:
    """One way after another, since a small card cannot hold two."""

    def rows(model: Decoder) -> Iterator[list[Any]]:
        ms: dict[str, float] = {}
        for name, way in WAYS.items():
            ms |= race({name: way(model)}, rounds=5)
            yield [name, ms[name] / STEPS, ms[PEER] / ms[name]]

    for tokens in 2048, 512:
        header = [f"{tokens:,} tokens", "ms per micro-step", f"Times as fast as {PEER}"]
        table(header, rows(dataclasses.replace(REFERENCE, tokens=tokens)))


def distance() -> None:
    """How far one update of SGD is from the large batch's, all in float32."""
    model, sgd = Decoder(jnp.float32, tokens=128), optax.sgd(1.0)
    wrapped, batches = jaxaccum.GradientAccumulation(sgd, STEPS), window(model)
    grad_fn = jax.value_and_grad(model.plain_loss)
    ways = {
        "A fused step, tiled loss": lambda: own_step(model, model.tiled_loss, wrapped),
        "fit, tiled loss": lambda: fit(model, wrapped),
        "MultiSteps": lambda: with_optax(optax.MultiSteps(sgd, STEPS), grad_fn, model, batches),
    }
    with jax.default_matmul_precision("highest"):
        expected = with_optax(sgd, grad_fn, model, [whole(batches)])()
        apart = lambda params: float(optax.tree.norm(optax.tree.sub(params, expected)))
        length = apart(random_params(model))
        rows = ([name, f"{apart(way()()) / length:.1e}"] for name, way in ways.items())
        table(["One update", "Distance from the large batch's"], rows)


def main() -> None:
    tables = {fn.__name__: fn for fn in (memory, speed, distance)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.setdefault(FRACTION, str(USABLE))  # The decoders do not fit in the default 75%.
    if args.peak_of:
        return print_peak(args.peak_of)
    # `memory` comes first, while this process has taken nothing of the card.
    for name in (name for name in tables if name in args.tables):
        tables[name]()
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}, optax {optax.__version__}")


if __name__ == "__main__":
    main()
