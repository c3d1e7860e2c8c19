"""The Engine's passes over a batch: into the window, into a whole gradient, or forwards only."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxaccum.base import trees
from jaxaccum.base.totals import Weight, share_of
from jaxaccum.base.trees import PyTree
from jaxaccum.core import microstep
from jaxaccum.core.buffer import new_buffer
from jaxaccum.core.state import AccumulationState
from jaxaccum.core.update import Stepped, Update
from jaxaccum.engine import hooks
from jaxaccum.engine.figures import Finish, Tally
from jaxaccum.engine.frozen import trained_part
from jaxaccum.engine.scoring import Score, Scoring
from jaxaccum.engine.state import EngineState, Pending
from jaxaccum.engine.tasks import Runner, Task
from jaxaccum.gradients.contribution import Contribution, Target
from jaxaccum.gradients.terms import value_of
from jaxaccum.parallel.layouts import SINGLE, Mapped


class Measured(NamedTuple):
    """What a backward pass found beside its gradient. With a mesh, it has a slice per replica."""

    loss: jax.Array | None
    weight: jax.Array
    tally: Tally


class Trained(NamedTuple):
    state: EngineState
    measured: Measured
    outputs: PyTree


class Evaluated(NamedTuple):
    tally: Tally
    weight: jax.Array
    outputs: PyTree


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Passes:
    tx: Update
    runner: Runner
    scoring: Scoring
    train_metrics: bool
    finish_metrics: Finish | None

    @property
    def adds_in_place(self) -> bool:
        """False if something has to see each batch's whole gradient before it is added."""
        is_checked = self.tx.nonfinite == "skip_microbatch"
        is_hooked = hooks.overridden(self.runner.hooks, "after_backward")
        return not (is_checked or is_hooked)

    def trained(self, state: EngineState) -> PyTree:
        return trained_part(state.params, self.runner.frozen)

    def accumulate(self, state: EngineState, batch: PyTree, keep_outputs: bool) -> Trained:
        """Adds a batch to the open window, straight from the backward pass if nothing forbids."""
        if not self.adds_in_place:
            return self._accumulate_whole(state, batch, keep_outputs)
        tx, layout, task = self.tx, self.tx.layout, self._training_task(keep_outputs)

        def step(window: AccumulationState, state: EngineState, batch: PyTree) -> Stepped:
            if not tx.keeps_buffer:
                window = window._replace(buffer=new_buffer(self.trained(state)))
            state = state._replace(opt_state=window)

            def factor(weight: Weight) -> jax.Array:
                # Without weight, a batch has a gradient only if it is that of a Mean's total.
                return microstep.gradient_factor(tx, window, jnp.where(weight == 0, 1, weight))

            target = Target(window.buffer, factor, microstep.rounding_seed(tx, window))
            result = self.runner.contribute(state, batch, task, target, layout)
            own = _measured(result, task)
            window = window._replace(buffer=result.sums)
            window = microstep.count_microbatch(tx, window, own.weight, own.loss)
            window = _with_uncounted_total(window, result)
            return Stepped(window, result.state, (layout.stacked(own), result.aux))

        tx.check_state(state.opt_state, state.params)
        layout.check_batch(batch)
        window, moved, (measured, outputs) = tx.on_replicas(
            step, state.opt_state, _without_window(state), batch
        )
        return Trained(_moved_on(state, moved)._replace(opt_state=window), measured, outputs)

    def backward(self, state: EngineState, batch: PyTree, keep_outputs: bool) -> Trained:
        """Leaves a batch's whole gradient in `state.pending`."""
        return self._whole_gradient(state, batch, self._training_task(keep_outputs))

    def backward_by_grad(self, state: EngineState, batch: PyTree, cotangent: PyTree) -> EngineState:
        # The parts of a batch are joined by a weighted mean, but these terms must add up. So each
        # is multiplied by the whole batch's weight here, and divided by its part's weight below.
        pair, weigh = self.scoring.pair, self.scoring.weigh
        whole_weight = jnp.float32(weigh(batch))
        cotangent = jax.tree.map(lambda x: x * whole_weight, cotangent)

        def score(_: PyTree, outputs: PyTree, part: dict[str, PyTree]) -> Score:
            given, needed = (jax.tree.map(jnp.shape, x) for x in (part["cotangent"], outputs))
            if given != needed:
                raise ValueError(f"The cotangent has shape {given}, the outputs {needed}.")
            pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(part["cotangent"]))
            product = sum(jnp.sum(y * slope, dtype=trees.widened(y)).real for y, slope in pairs)
            return Score(jnp.asarray(product / weigh(part["batch"])), {})

        task = Task(
            inputs_of=lambda part: pair(part["batch"]).inputs,
            score=score,
            weigh=lambda part: weigh(part["batch"]),
            training=True,
            keeps_outputs=False,
            uses_criterion=False,
        )
        after = self._whole_gradient(state, {"batch": batch, "cotangent": cotangent}, task).state
        # A criterion that returns a Mean has the true weight, and JAX drops the rest of its pass.
        # This method does not need the criterion, so one that cannot take the batch is no error.
        counted = None
        with contextlib.suppress(Exception):
            counted = self.evaluate(state, batch, keep_outputs=False).weight
        if counted is None or after.pending is None or not self.scoring.has_own_count:
            return after
        weight = share_of(after.pending.weight, whole_weight) * counted
        return after._replace(pending=after.pending._replace(weight=weight))

    def add_pending(self, state: EngineState) -> EngineState:
        """Moves the gradient from `state.pending` into the open window."""
        assert state.pending is not None
        grads, loss, weight = state.pending
        window = self.tx.add(state.opt_state, grads, self.trained(state), weight=weight, value=loss)
        return state._replace(opt_state=window, pending=None)

    def forward(self, state: EngineState, inputs: tuple[PyTree, ...], training: bool) -> PyTree:
        task = Task(
            inputs_of=lambda part: part,
            score=lambda *_: Score(jnp.zeros(()), {}),
            weigh=lambda _: 1,
            training=training,
            keeps_outputs=True,
            uses_criterion=False,
        )
        # In training, each replica has its own statistics and keys, as in the backward pass.
        layout = self.tx.layout if training else SINGLE

        def on_one_replica(state: EngineState, inputs: PyTree) -> Mapped:
            return Mapped(None, self.runner.contribute(state, inputs, task, None, layout).aux)

        layout.check_batch(inputs)
        return layout.map(on_one_replica, state, inputs).split

    def evaluate(self, state: EngineState, batch: PyTree, keep_outputs: bool) -> Evaluated:
        score = functools.partial(self.scoring.score, with_metrics=True)
        task = dataclasses.replace(self._training_task(keep_outputs), score=score, training=False)
        result = self.runner.contribute(state, batch, task, None, SINGLE)
        tally = Tally(result.terms, result.metrics)
        return Evaluated(tally, jnp.float32(result.counts.weight), result.aux)

    def _training_task(self, keep_outputs: bool) -> Task:
        def score(params: PyTree, outputs: PyTree, batch: PyTree) -> Score:
            found = self.scoring.score(params, outputs, batch, with_metrics=self.train_metrics)
            if isinstance(found.loss, dict) and len(found.loss) > 1 and self.tx.keeps_buffer:
                raise ValueError(
                    f"The loss terms {sorted(found.loss)} each have a denominator that is not "
                    "known until a window ends, so they cannot share its one buffer. Use steps=1, "
                    "give the Engine the whole batch, and split it with microbatch_size."
                )
            return found

        return Task(
            inputs_of=lambda batch: self.scoring.pair(batch).inputs,
            score=score,
            weigh=self.scoring.weigh,
            training=True,
            keeps_outputs=keep_outputs,
            uses_criterion=True,
        )

    def _accumulate_whole(self, state: EngineState, batch: PyTree, keep_outputs: bool) -> Trained:
        after, measured, outputs = self.backward(state, batch, keep_outputs)
        after = self.add_pending(after)
        dropped = after.opt_state.sums.dropped > state.opt_state.sums.dropped

        def unless_dropped(total: jax.Array) -> jax.Array:
            return jnp.where(dropped, 0, total.T).T  # The replicas' axis is the first.

        tally = jax.tree.map(unless_dropped, measured.tally)
        return Trained(after, measured._replace(tally=tally), outputs)

    def _whole_gradient(self, state: EngineState, batch: PyTree, task: Task) -> Trained:
        layout = self.tx.layout

        def on_one_replica(state: EngineState, batch: PyTree) -> Mapped:
            trained = self.trained(state)
            result = self.runner.contribute(state, batch, task, Target(new_buffer(trained)), layout)
            grads = trees.cast_like(result.sums, trained)
            grads = hooks.through(self.runner.hooks, "after_backward", state.hook_states, grads)
            own = layout.stacked((grads, _measured(result, task)))
            return Mapped(result.state, (*own, result.aux))

        layout.check_batch(batch)
        moved, (grads, measured, outputs) = layout.map(on_one_replica, state, batch)
        pending = Pending(grads, measured.loss, measured.weight)
        return Trained(_moved_on(state, moved)._replace(pending=pending), measured, outputs)


def _measured(result: Contribution, task: Task) -> Measured:
    # A single term has kept the loss in float32, and gives 0 for pure padding.
    loss = result.loss if result.counts.has_several_terms else value_of(result.terms)
    named = {name: term for name, term in result.terms.items() if name}
    return Measured(
        loss if task.uses_criterion else None,
        jnp.float32(result.weight),
        Tally(named, result.metrics),
    )


def _with_uncounted_total(window: AccumulationState, result: Contribution) -> AccumulationState:
    """The window's loss includes a `Mean` that has a total but no count."""
    if len(result.counts.terms) != 1:
        return window
    (term,), sums = result.terms.values(), window.sums
    total = jnp.where(term.count == 0, term.total, 0).astype(sums.value_sum.dtype)
    return window._replace(sums=sums._replace(value_sum=sums.value_sum + total))


def _without_window(state: EngineState) -> EngineState:
    return state._replace(opt_state=None)  # type: ignore[arg-type]


def _moved_on(state: EngineState, new_model_state: PyTree) -> EngineState:
    """The state after a backward pass, which has used up the first half of its key."""
    kept = trees.cast_like(new_model_state, state.model_state, "model_state")
    return state._replace(model_state=kept, key=jax.random.split(state.key)[1])
