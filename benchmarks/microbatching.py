"""`value_and_grad` against `optax.microbatch` and a plain scan."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxaccum
from benchmarks.harness import race, table
from benchmarks.workloads import normal


def loss_fn(params: Any, tokens: jax.Array) -> jax.Array:
    def block(h: jax.Array, w: Any) -> tuple[jax.Array, None]:
        return h + jax.nn.gelu(h @ w[0]) @ w[1], None

    h, _ = jax.lax.scan(block, params["embedding"][tokens], params["blocks"])
    logits = h @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()


def plain_scan(params: Any, tokens: jax.Array) -> Any:
    def add(total: Any, row: jax.Array) -> tuple[Any, None]:
        result = jax.value_and_grad(loss_fn)(params, row[None])
        return optax.tree.add_scale(total, 1 / len(tokens), result), None

    return jax.lax.scan(add, (0.0, optax.tree.zeros_like(params)), tokens)[0]


def main() -> None:
    params = {
        "embedding": normal(8192, 256) / 16,
        "blocks": (normal(8, 256, 1024, seed=1) / 16, normal(8, 1024, 256, seed=2) / 32),
    }
    ours = functools.partial(jaxaccum.value_and_grad, loss_fn, microbatch_size=1)
    mean = optax.microbatching.AccumulationType.MEAN
    peer = optax.microbatch(jax.value_and_grad(loss_fn), 1, 1, accumulator=mean)
    contenders = {
        "optax.microbatch": (peer, 8),
        "plain scan": (plain_scan, 8),
        "jaxaccum": (ours(), 8),
        "jaxaccum with weight_fn": (ours(weight_fn=lambda tokens: (tokens > 0).sum()), 8),
        "jaxaccum, 80 rows": (ours(), 80),
    }
    runners, scratch, compile_seconds = {}, {}, {}
    for name, (fn, rows) in contenders.items():
        tokens = jax.random.randint(jax.random.key(0), (rows, 32), 0, 8192)
        jax.clear_caches()
        start = time.perf_counter()
        compiled: Any = jax.jit(fn).lower(params, tokens).compile()
        compile_seconds[name] = time.perf_counter() - start
        scratch[name] = compiled.memory_analysis().temp_size_in_bytes
        runners[name] = functools.partial(compiled, params, tokens)
    per_row = {name: ms / contenders[name][1] for name, ms in race(runners, 15).items()}
    ratio = lambda figures, name: figures[name] / figures["optax.microbatch"]
    table(
        ["", "Scratch / optax.microbatch", "Time per row / optax.microbatch", "Seconds to compile"],
        ([n, ratio(scratch, n), ratio(per_row, n), compile_seconds[n]] for n in contenders),
    )
