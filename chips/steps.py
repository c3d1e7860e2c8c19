"""Training steps with jaxaccum and with its peers, compiled for a chip."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxaccum
from benchmarks import training
from benchmarks.decoders import Decoder, autocast_loss, engine_for, size_of
from benchmarks.training import STEPS, Loss, Step, clipped, on_each_replica, ours, step_of
from chips.compilers import Chip, Plan, compile_for, compile_traced, on_one, placed


class Need(NamedTuple):
    total: int  # In bytes.
    overhead: float  # In parameter sizes, beyond the parameters, AdamW's moments and one sum.
    hlo: str


def overhead(total: int, params: Any) -> float:
    """What `total` holds beside the parameters, two moments like them and one float32 sum."""
    float32_sum = jnp.float32(0).nbytes * sum(x.size for x in jax.tree.leaves(params))
    return (total - float32_sum) / size_of(params) - 3


def need_of(chip: Chip, tx: Any, step: Step, params: Any, batch: Any) -> Need:
    args = on_one(chip, (params, jax.eval_shape(tx.init, params), batch))
    plan = compile_for(chip, step, *args, donated=2)
    return Need(plan.total, overhead(plan.total, params), plan.hlo)


def update_alone(chip: Chip, tx: Any, model: Decoder) -> Need:
    """The step from a gradient that is given, and so is not counted as overhead."""
    need = need_of(chip, tx, training.update_alone(tx), model.params, model.params)
    return need._replace(overhead=need.overhead - 1)


def micro_step(chip: Chip, tx: Any, model: Decoder, loss_fn: Loss, *, fused: bool) -> Need:
    """One micro-step on one row."""
    step = step_of(tx, loss_fn)
    return need_of(chip, tx, jaxaccum.fuse(step) if fused else step, model.params, model.batch(1))


def whole_step(
    chip: Chip, tx: Any, model: Decoder, *, tiled: bool = False, fused: bool = False
) -> Need:
    return micro_step(chip, tx, model, model.tiled_loss if tiled else model.plain_loss, fused=fused)


def under_autocast(chip: Chip, tx: Any, model: Decoder, *, fused: bool) -> Need:
    """With the tiled loss, for a model that casts nothing itself."""
    return micro_step(chip, tx, model, autocast_loss(model, chip.half), fused=fused)


def whole_batch(chip: Chip, split: Callable[[Loss], Any], model: Decoder, loss_fn: Loss) -> Need:
    """One update from a batch that `split(loss_fn)` computes one row at a time."""
    tx = clipped()
    return need_of(chip, tx, step_of(tx, loss_fn, split), model.params, model.batch(STEPS))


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
    traced = engine._programs.traced_for_fit(*engine_arguments(chip, engine, model))
    plan = max(compile_traced(chip, program) for program in traced.values())
    return Need(plan.total, overhead(plan.total, model.params), plan.hlo)


def accumulating(chip: Chip, model: Decoder, **options: Any) -> int:
    """The bytes of `fit`'s accumulating program, which is the one that grows with the tokens."""
    engine = colab_engine(model, **options)
    traced = engine._programs.accumulate.trace(*engine_arguments(chip, engine, model))
    return compile_traced(chip, traced).total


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

    traced = engine._programs.traced_for_fit(state, batch)
    if fused:
        step = step_of(tx, model.tiled_loss, on_each_replica(mesh))
        jitted = jax.jit(jaxaccum.fuse(step), donate_argnums=(0, 1))
        traced["fused"] = jitted.trace(state.params, state.opt_state, batch)
    leaves = jax.tree.leaves((state.params, state.opt_state))
    staying = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    return Shared(staying, {name: compile_traced(chip, x) for name, x in traced.items()})


def lora(chip: Chip, model: Decoder) -> int:
    return fit(chip, model, frozen=lambda path: "lora" not in path).total


def recomputed(chip: Chip, model: Decoder) -> Need:
    """A fused step of the model without its checkpoints and with all logits."""
    return micro_step(chip, ours(), model, model.recomputed_loss, fused=True)


def on_four_bits(chip: Chip, model: Decoder) -> int:
    """A fused LoRA step whose loss begins by unpacking all the weights, in blocks of 64."""
    shapes = model.params
    adapted = jax.tree.map_with_path(lambda path, _: "lora" in jax.tree_util.keystr(path), shapes)

    def packed(is_adapter: bool, x: Any) -> Any:
        rows, blocks = x.shape[:-1], x.shape[-1] // 64
        codes = jax.ShapeDtypeStruct((*rows, blocks, 32), jnp.uint8)
        return None if is_adapter else (codes, jax.ShapeDtypeStruct((*rows, blocks, 1), x.dtype))

    def unpacked(like: Any, adapter: Any, base: Any) -> jax.Array:
        if base is None:
            return adapter
        codes, scales = base
        levels = jnp.linspace(-1, 1, 16)[jnp.concatenate([codes >> 4, codes & 15], -1)]
        return (levels * scales).astype(like.dtype).reshape(like.shape)

    def loss_fn(adapters: Any, given: Any) -> jax.Array:
        base, batch = given
        return model.plain_loss(jax.tree.map(unpacked, shapes, adapters, base), batch)

    adapters = jax.tree.map(lambda is_adapter, x: x if is_adapter else None, adapted, shapes)
    tx, given = ours(), (jax.tree.map(packed, adapted, shapes), model.batch(1))
    step = jaxaccum.fuse(step_of(tx, jaxaccum.recompute(loss_fn)))
    return need_of(chip, tx, step, adapters, given).total


def gradient(chip: Chip, loss_fn: Any, model: Decoder) -> int:
    """The bytes that the gradient of two rows needs, beside itself and the parameters."""
    plan = compile_for(
        chip, jax.value_and_grad(loss_fn), *on_one(chip, (model.params, model.batch(2)))
    )
    return plan.total - 2 * size_of(model.params)
