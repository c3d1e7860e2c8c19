"""The Engine's model, hooks and criterion, as an objective for the one gradient path."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccum.base import randomness, trees
from jaxaccum.base.totals import Weight
from jaxaccum.base.trees import PyTree
from jaxaccum.core.loss_scale import scale_loss
from jaxaccum.data.batch import as_tuple
from jaxaccum.data.padding import Shapes
from jaxaccum.engine import hooks
from jaxaccum.engine.frozen import Frozen, trained_part, with_trained
from jaxaccum.engine.inference import inference_params
from jaxaccum.engine.models.function import Call, FunctionModel, Variables
from jaxaccum.engine.scoring import Score
from jaxaccum.engine.state import EngineState
from jaxaccum.gradients import loop, model_state
from jaxaccum.gradients.contribution import Contribution, Inputs, Objective, Outputs, Target
from jaxaccum.gradients.microbatched import Applied, apply_in_parts
from jaxaccum.parallel import batches
from jaxaccum.parallel.layouts import SINGLE, Layout
from jaxaccum.precision.autocast import autocast
from jaxaccum.precision.cast_jaxpr import run_in_half
from jaxaccum.precision.cast_rules import Policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What a pass computes. Each of its functions takes a batch, or any part of one."""

    inputs_of: Callable[[PyTree], PyTree]
    score: Callable[[PyTree, PyTree, PyTree], Score]  # Takes parameters, outputs and a batch.
    weigh: Callable[[PyTree], Weight]
    training: bool
    keeps_outputs: bool
    uses_criterion: bool


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Runner:
    model: FunctionModel
    half_dtype: np.dtype | None
    rows_at_a_time: int | None  # On one replica.
    coupled: bool
    keyword_inputs: bool
    frozen: Frozen
    hooks: tuple[hooks.Hook, ...]
    shapes: Shapes

    def contribute(
        self, state: EngineState, batch: PyTree, task: Task, target: Target | None, layout: Layout
    ) -> Contribution:
        """One replica's contribution. Its `aux` is the model's outputs, if the task keeps them."""
        self.shapes.note(batch, is_backward=target is not None)
        params = state.params if task.training else inference_params(state)
        size = self.rows_at_a_time if self.rows_at_a_time and batches.count_rows(batch) else None
        # Under `coupled`, every replica scores all replicas' rows, and takes an even part of that.
        pool = layout if self.coupled and task.uses_criterion else SINGLE

        def evaluate(given: Inputs) -> Outputs:
            own = state._replace(params=with_trained(given.params, params))
            if self.coupled and size is not None:
                step = functools.partial(self._apply_to_part, own, task)
                applied = apply_in_parts(
                    step, given.batch, given.state, given.extra, size, averages_scalars=True
                )
            else:
                applied = self._apply(own, task, given.batch, given.state, given.extra)
            score = self._score(task, own.params, *pool.gathered((applied.outputs, given.batch)))
            loss, metrics = _even_part(score, pool)
            kept = applied.outputs if task.keeps_outputs else None
            return Outputs(loss, metrics, kept, applied.state)

        def weigh(batch: PyTree) -> Weight:
            weight = task.weigh(pool.gathered(batch))
            return weight if pool.is_single else weight / pool.shape[0]

        def to_differentiate(loss: jax.Array) -> jax.Array:
            if task.uses_criterion:
                loss = hooks.through(self.hooks, "before_backward", state.hook_states, loss)
            return scale_loss(loss, state)

        objective = Objective(
            evaluate=evaluate,
            weigh=weigh,
            microbatch_size=None if self.coupled else size,
            aux_reduction="concat",
            to_differentiate=to_differentiate,
        )
        own_key = model_state.split_streams(randomness.find_keys(state.key), layout)
        key = jax.random.split(own_key)[0]
        inputs = Inputs(trained_part(params, self.frozen), batch, state.model_state, key)
        return loop.contribute(objective, inputs, target, layout)

    def _score(self, task: Task, params: PyTree, outputs: PyTree, batch: PyTree) -> Score:
        """The criterion stays as written, but `linear_cross_entropy` in it is the model's head."""
        score = functools.partial(task.score, params, outputs, batch)
        if self.half_dtype is None:
            return score()
        return run_in_half(score, Policy(self.half_dtype, only_heads=True))

    def _apply(
        self, state: EngineState, task: Task, rows: PyTree, carried: PyTree, key: jax.Array
    ) -> Applied:
        """Hooks, the model, and hooks again. `carried` is the model's state."""
        through = functools.partial(hooks.through, self.hooks)
        inputs = as_tuple(task.inputs_of(rows))
        inputs = as_tuple(through("before_forward", state.hook_states, inputs, task.training))
        call = Call.of(inputs, as_keywords=self.keyword_inputs)

        def apply() -> Applied:
            return self.model.apply(Variables(state.params, carried), call, key, task.training)

        applied = apply() if self.half_dtype is None else autocast(apply, self.half_dtype)()
        outputs = through("after_forward", state.hook_states, applied.outputs, task.training)
        return applied._replace(outputs=outputs)

    def _apply_to_part(
        self, state: EngineState, task: Task, rows: PyTree, carried: PyTree, key: jax.Array
    ) -> Applied:
        """As `_apply`, but a part that is pure padding leaves the statistics as they are."""
        outputs, new = self._apply(state, task, rows, carried, key)
        new = trees.cast_like(new, carried, "the model's state")
        usable = model_state.is_usable(new, carried, task.weigh(rows), 0.0)
        return Applied(outputs, model_state.with_statistics_if(usable, new, carried))


def _even_part(score: Score, pool: Layout) -> Score:
    """A replica's part of a score that all of them have computed alike."""
    if pool.is_single:
        return score

    def once(metric: PyTree) -> PyTree:
        if trees.is_numeric(metric) and not jnp.ndim(metric):
            return metric  # A plain mean goes by its weight.
        return jax.tree.map(lambda x: jnp.where(pool.index() == 0, x, 0), metric)

    loss = score.loss
    if isinstance(loss, dict):
        loss = jax.tree.map(lambda x: x / pool.shape[0], loss)
    return Score(loss, {name: once(metric) for name, metric in score.metrics.items()})
