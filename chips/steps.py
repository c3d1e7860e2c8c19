"""Training steps with jaxaccum and with its peers, compiled for a chip."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxaccum
from benchmarks.decoders import Decoder, autocast_loss, count_tokens, engine_for, size_of
from chips.compilers import Chip, Plan, compile_for, compile_lowered, on_one, placed

STEPS = 8
ADAMW = optax.adamw(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
MULTISTEPS = optax.MultiSteps(CLIPPED, STEPS)


class Need(NamedTuple):
    total: int  # In bytes.
    overhead: float  # In parameter sizes, beyond the parameters, AdamW's moments and one sum.
    hlo: str


def ours(optimizer: Any = ADAMW, **options: Any) -> Any:
    return jaxaccum.GradientAccumulation(optimizer, STEPS, **{"clip_norm": 1.0, **options})


def overhead(total: int, params: Any) -> float:
    """What `total` holds beside the parameters, two moments like them and one float32 sum."""
    float32_sum = jnp.float32(0).nbytes * sum(x.size for x in jax.tree.leaves(params))
    return (total - float32_sum) / size_of(params) - 3


def training_step(
    chip: Chip, tx: Any, grad_fn: Callable[..., Any], params: Any, batch: Any, fused: bool = False
) -> Need:
    """`grad_fn` returns the loss too, or the compiler would drop a part of the forward pass."""

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        loss, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    args = on_one(chip, (params, jax.eval_shape(tx.init, params), batch))
    plan = compile_for(chip, jaxaccum.fuse(step) if fused else step, *args, donated=2)
    return Need(plan.total, overhead(plan.total, params), plan.hlo)


def update_alone(chip: Chip, tx: Any, model: Decoder) -> Need:
    """The step from a gradient that is given, and so is not counted as overhead."""
    need = training_step(chip, tx, lambda _, grads: (None, grads), model.params, model.params)
    return need._replace(overhead=need.overhead - 1)


def whole_step(
    chip: Chip, tx: Any, model: Decoder, *, tiled: bool = False, fused: bool = False
) -> Need:
    """One micro-step on one row."""
    loss_fn = model.tiled_loss if tiled else model.plain_loss
    grad_fn = jax.value_and_grad(loss_fn)
    return training_step(chip, tx, grad_fn, model.params, model.batch(1), fused)


def whole_batch(chip: Chip, split: Callable[..., Any], model: Decoder, loss_fn: Any) -> Need:
    """One update from a batch that `split(loss_fn)` computes one row at a time."""
    return training_step(chip, CLIPPED, split(loss_fn), model.params, model.batch(STEPS))


def our_split(loss_fn: Any) -> Any:
    return jaxaccum.value_and_grad(loss_fn, microbatch_size=1, weight_fn=count_tokens)


def optax_split(loss_fn: Any) -> Any:
    return optax.microbatch(jax.value_and_grad(loss_fn), argnums=1, microbatch_size=1)


def under_autocast(chip: Chip, tx: Any, model: Decoder, *, fused: bool) -> Need:
    """One micro-step with the tiled loss, for a model that casts nothing itself."""
    loss_fn = autocast_loss(model, chip.half)
    return training_step(chip, tx, jax.value_and_grad(loss_fn), model.params, model.batch(1), fused)


def colab_engine(
    model: Decoder, head: Any = None, tx: Any = None, **options: Any
) -> jaxaccum.Engine:
    """A model under autocast, with token weights, a dynamic scale and the tiled loss."""
    in_float32 = dataclasses.replace(model, half=jnp.float32)
    tx = tx or ours(loss_scale=jaxaccum.DynamicLossScale())
    return engine_for(in_float32, tx, head, autocast=model.half, **options)


def engine_arguments(chip: Chip, engine: jaxaccum.Engine, model: Decoder, rows: int = 1) -> Any:
    return on_one(chip, (jax.eval_shape(engine.init, model.params), model.batch(rows)))


def fit(chip: Chip, model: Decoder, **options: Any) -> Need:
    """The larger of the programs that `fit` runs."""
    engine = colab_engine(model, **options)
    lowered = engine._programs.lowered_for_fit(*engine_arguments(chip, engine, model))
    plan = max(compile_lowered(chip, program) for program in lowered.values())
    return Need(plan.total, overhead(plan.total, model.params), plan.hlo)


def accumulating(chip: Chip, model: Decoder, **options: Any) -> int:
    """The bytes of `fit`'s accumulating program, which is the one that grows with the tokens."""
    engine = colab_engine(model, **options)
    lowered = engine._programs.accumulate.lower(*engine_arguments(chip, engine, model))
    return compile_lowered(chip, lowered).total


class Shared(NamedTuple):
    """What each of a chip's devices needs with `mesh=`, in bytes."""

    staying: int  # The parameters and the state.
    programs: dict[str, Plan]


def on_all(chip: Chip, model: Decoder, *, split: bool, fused: bool = True) -> Shared:
    """`fit`'s programs and a fused step, with one row on each device."""
    mesh = jax.sharding.Mesh(np.array(chip.devices), ("data",))
    tx = ours(mesh=mesh, shard_optimizer=split, loss_scale=jaxaccum.DynamicLossScale())
    engine = colab_engine(model, tx=tx)
    state = engine.init(placed(model.params, jax.NamedSharding(mesh, jax.P())))
    batch = placed(model.batch(mesh.size), jax.NamedSharding(mesh, jax.P("data")))

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        grads = jaxaccum.per_replica(jax.grad(model.tiled_loss), mesh)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    lowered = engine._programs.lowered_for_fit(state, batch)
    if fused:
        jitted = jax.jit(jaxaccum.fuse(step), donate_argnums=(0, 1))
        lowered["fused"] = jitted.lower(state.params, state.opt_state, batch)
    leaves = jax.tree.leaves((state.params, state.opt_state))
    staying = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    return Shared(staying, {name: compile_lowered(chip, x) for name, x in lowered.items()})


def lora(chip: Chip, model: Decoder) -> int:
    return fit(chip, model, frozen=lambda path: "lora" not in path).total


def gradient(chip: Chip, loss_fn: Any, model: Decoder) -> int:
    """The bytes that the gradient of two rows needs, beside itself and the parameters."""
    plan = compile_for(
        chip, jax.value_and_grad(loss_fn), *on_one(chip, (model.params, model.batch(2)))
    )
    return plan.total - 2 * size_of(model.params)
