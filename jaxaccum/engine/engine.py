"""The Engine's methods for making a state, taking a micro-step and evaluating."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxaccum.base import arguments
from jaxaccum.base.trees import PyTree
from jaxaccum.data import texts
from jaxaccum.data.batch import Batch, as_arrays
from jaxaccum.data.padding import Padding
from jaxaccum.data.windows import nonempty
from jaxaccum.engine import adapter, models
from jaxaccum.engine.figures import Figures, Finish, Logs, as_numbers, finished, host_sum
from jaxaccum.engine.first_state import completed, first_state, own_copy
from jaxaccum.engine.frozen import Frozen
from jaxaccum.engine.hooks import Hook, evaluated_averages
from jaxaccum.engine.inference import inference_variables, with_chosen_params
from jaxaccum.engine.loading import Loading
from jaxaccum.engine.memory import Memory, measure
from jaxaccum.engine.models.function import Variables
from jaxaccum.engine.optimizer import as_accumulation, with_default_scale
from jaxaccum.engine.passes import Learned
from jaxaccum.engine.programs import Programs
from jaxaccum.engine.scoring import (
    BatchFn,
    ByCriterion,
    CriterionFn,
    MetricsFn,
    as_tuple,
    asks_for_params,
)
from jaxaccum.engine.setup import Setup
from jaxaccum.engine.state import EngineState, check_state, idle
from jaxaccum.gradients.contribution import WeightFn
from jaxaccum.gradients.terms import value_of
from jaxaccum.precision.autocast import half_dtype


class StepwiseEngine:
    """All of the `Engine` that takes one batch at a time. `fit/engine.py` adds whole runs."""

    def __init__(
        self,
        model: object,
        optimizer: optax.GradientTransformation,
        criterion: CriterionFn,
        *,
        batch_fn: BatchFn | None = None,
        keyword_inputs: bool = False,
        weight_fn: WeightFn | None = None,
        metrics_fn: MetricsFn | None = None,
        finish_metrics: Finish | None = None,
        train_metrics: bool = False,
        autocast: DTypeLike | None = None,
        microbatch_size: int | None = None,
        coupled: bool = False,
        frozen: Frozen = None,
        hooks: Sequence[Hook[Any]] = (),
        switch_modes: bool = True,
        padding: Padding | None = None,
    ) -> None:
        tx = as_accumulation(optimizer)
        arguments.function("criterion", criterion)
        functions: dict[str, Any] = {
            "batch_fn": batch_fn,
            "weight_fn": weight_fn,
            "metrics_fn": metrics_fn,
        }
        for name, fn in (*functions.items(), ("finish_metrics", finish_metrics)):
            arguments.function(name, fn, optional=True)
        if microbatch_size is not None:
            microbatch_size = arguments.positive_int("microbatch_size", microbatch_size)
        elif coupled and tx.mesh is None:
            raise ValueError("coupled=True needs a microbatch_size, or nothing is split.")
        if train_metrics and metrics_fn is None and finish_metrics is None:
            raise ValueError("train_metrics=True needs a metrics_fn or finish_metrics.")
        if not isinstance(hooks, Sequence) or not all(isinstance(hook, Hook) for hook in hooks):
            raise TypeError(f"hooks must be a list of Hooks, got {arguments.describe(hooks)}.")
        if len(evaluated_averages(hooks)) > 1:
            raise ValueError("Only one EMA can have evaluate=True.")
        half = None if autocast is None else half_dtype("autocast", autocast)
        if half == jnp.float16 and tx.loss_scale is None:
            tx = with_default_scale(tx, hooks)
        adapted = models.adapt(model, frozen, switch_modes=switch_modes)
        self._setup = Setup(
            tx=tx,
            model=adapted,
            freezing=adapted.modes.freezing,
            scoring=ByCriterion(criterion=criterion, keyword_inputs=keyword_inputs, **functions),
            hooks=tuple(hooks),
            half_dtype=half,
            rows_at_a_time=microbatch_size and tx.layout.rows_each(microbatch_size),
            coupled=coupled,
            train_metrics=train_metrics,
            finish_metrics=finish_metrics,
        )
        self._programs = Programs(self._setup)
        self._loading = Loading(self._programs, padding)

    def init(
        self,
        params: optax.Params | None = None,
        *,
        model_state: PyTree = None,
        batch: object = None,
        key: jax.Array | None = None,
        trained_params: Mapping[str, ArrayLike] | None = None,
    ) -> EngineState:
        """Makes the first state. It shares the frozen parameters, and has copies of the rest.

        Args:
            params: The parameters, or a Linen module's variables. NNX and Equinox models have their
                own. From `jax.ShapeDtypeStruct`s, you get a state of shapes and shardings.
            model_state: For a function or an Equinox model that takes `state=` and returns
                `(outputs, new_state)`, the first state.
            batch: An example batch, from which a Linen module makes its variables.
            key: Seeds that, and the keys that the model gets. The default is seed 0.
            trained_params: Values for the trained parameters, as from `get_trained_params`.

        Returns:
            The `EngineState`.
        """
        example = None if batch is None else as_arrays(batch)
        key = jax.random.key(0) if key is None else key
        return first_state(
            self._setup, Variables(params, model_state), example, key, trained_params
        )

    def get_model(self, state: EngineState, *, params: optax.Params | None = None) -> Any:
        """The trained model in evaluation mode, as a copy that shares the frozen parameters.

        Args:
            state: The state. Its parameters are those that evaluation uses, so under a
                schedule-free optimizer or `EMA(evaluate=True)` they are the average.
            params: Parameters to use instead, as they are, such as an `EMA`'s hook state.

        Returns:
            A module for NNX, the variables for Linen, the model for Equinox (paired with its state
            if it has one), and a function of the inputs for a function.
        """
        return self._setup.model.export(own_copy(self._setup, self._to_use(state, params)))

    def get_trained_params(
        self, state: EngineState, *, params: optax.Params | None = None
    ) -> dict[str, np.ndarray]:
        """The parameters that are not frozen, by their paths, as `safetensors` saves them.

        The model's statistics come with them, under paths that begin with `model_state`.
        `params` is as for `get_model`. `init(trained_params=...)` takes the result back.
        """
        return adapter.exported(self._setup, self._to_use(state, params))

    def memory(self, state: EngineState, batch: object, *, eval_batch: object = None) -> Memory:
        """Compiles what `fit` would run, and tells what it needs on each device.

        The state and the batch may consist of `jax.ShapeDtypeStruct`s, as `init` gives for
        parameters of that kind. Their shardings say which devices to compile for.

        Given an `eval_batch`, it covers evaluation too.

        Returns:
            The bytes in `.total`, by name in `.parts`, and by program in `.programs`. `.largest`
            has the largest temporary arrays. Print the result to see all that.
        """
        evaluated = None if eval_batch is None else self._load(state, eval_batch, training=False)
        return measure(self._programs, self._ready(state), self._load(state, batch), evaluated)

    def train_step(
        self, state: EngineState, batch: object, *, flush: chex.Numeric = False
    ) -> tuple[EngineState, Logs]:
        """Takes one compiled micro-step. `state` is donated, so go on with the one returned.

        Returns:
            The next state and the logs. These hold the micro-batch's unscaled `"loss"`, its terms
            and training metrics, the fields of `Report`, and the hyperparameters under
            `optax.inject_hyperparams`. A metric takes the place of a field of its name.
        """
        state, step = self._programs.train(self._ready(state), self._load(state, batch), flush)
        logs, hyperparameters = step.closed
        return state, {**hyperparameters, **logs, **step.figures}

    def eval_step(self, state: EngineState, batch: object) -> Logs:
        """The `"loss"`, the `"weight"` and the metrics of one batch, in evaluation mode.

        Every call draws the same noise. `evaluate` gives each batch its own.
        """
        loss, weight, tally, *_ = self._evaluate(state, self._load(state, batch, training=False))
        figures = {"loss": loss, **tally.figures(jnp, 0), "weight": weight}
        return finished(figures, self._setup.finish_metrics)

    def evaluate(self, state: EngineState, loader: Iterable[object]) -> Figures:
        """The loss and the metrics over a whole `loader`, and its total weight."""
        batches = (self._load(state, x, training=False) for x in nonempty(loader, "eval_loader"))
        results = [self._evaluate(state, batch, index) for index, batch in enumerate(batches)]
        tally = host_sum([result.tally for result in results])
        weight = np.sum(jax.device_get([result.weight for result in results]), dtype=float)
        figures = {"loss": tally.loss(np, np.nan), **tally.figures(np, np.nan), "weight": weight}
        return as_numbers(finished(as_numbers(figures), self._setup.finish_metrics))

    def forward(self, state: EngineState, *inputs: object, training: bool = True) -> PyTree:
        """The model's outputs for `inputs`. If `training`, with the next `backward`'s dropout."""
        check_state(state)
        loaded = self._loading.as_it_is(as_arrays(inputs), state)
        return self._programs.forward(with_chosen_params(state), loaded, training=training)

    def calc_loss(
        self, outputs: PyTree, labels: object, *, params: optax.Params | None = None
    ) -> jax.Array:
        """The criterion's unscaled loss for `outputs` and `labels`. It may need `params`."""
        if params is None and asks_for_params(self._setup.scoring.criterion):
            raise TypeError("The criterion takes the parameters, so pass params=state.params.")
        return value_of(
            self._setup.scoring.loss(
                params, outputs, texts.as_none(*cast(tuple[object], as_arrays((labels,))))
            )
        )

    def backward(self, state: EngineState, batch: object) -> tuple[EngineState, jax.Array]:
        """Runs forward and backward. Returns a state with gradients for `step`, and the loss."""
        return self._programs.backward(self._ready(state), self._load(state, batch))

    def backward_by_grad(self, state: EngineState, batch: object, cotangent: PyTree) -> EngineState:
        """As `backward`, from the unscaled `cotangent` that a mean loss gives the outputs."""
        state = self._ready(state)
        loaded: Any = self._loading.as_it_is(as_arrays((batch, cotangent)), state)
        return self._programs.backward_by_grad(state, *loaded)[0]

    def step(self, state: EngineState, *, flush: chex.Numeric = False) -> tuple[EngineState, Logs]:
        """As `train_step`, for the gradients of `backward`. Without any, raises `ValueError`."""
        check_state(state)
        state = completed(self._setup, state)
        if state.pending is None:
            raise ValueError("step has no gradients. Call backward or backward_by_grad before it.")
        state, closed = self._programs.step(self.zero_grad(state), state.pending, flush)
        return state, {**closed.hyperparameters, **closed.logs}

    def zero_grad(self, state: EngineState) -> EngineState:
        """Drops gradients that `step` has not taken. To discard the open window, use `reset`."""
        check_state(state)
        return state._replace(pending=None)

    def forward_backward_step(
        self,
        state: EngineState,
        data_iter: Iterator[object],
        forward_only: bool = False,
        return_loss: bool = True,
    ) -> tuple[EngineState, tuple[PyTree, PyTree, PyTree]]:
        """Trains on the next batch of `data_iter`, or evaluates it if `forward_only`.

        Returns:
            The new state and `(output, label, loss)`. The last two are `None` without
            `return_loss`. At the end of the data, `StopIteration` is raised.
        """
        if not (forward_only or return_loss):
            raise ValueError("Training needs the loss: return_loss=False needs forward_only=True.")
        if not isinstance(data_iter, Iterator):
            raise TypeError(
                "data_iter must be an iterator. Pass iter(loader), made once per epoch."
            )
        state = self._ready(state)  # Before a batch is taken, which an error would lose.
        batch = self._load(state, next(data_iter), training=not forward_only)
        inputs, labels = self._setup.scoring.pair(batch)
        if not return_loss:
            return state, (self.forward(state, *as_tuple(inputs), training=False), None, None)
        if forward_only:
            result = self._evaluate(state, batch, keep_outputs=True)
            return state, (result.outputs, labels, result.loss)
        state, step = self._programs.train(state, batch, False, keep_outputs=True)
        return state, (step.learned.outputs, labels, step.learned.loss)

    def _ready(self, state: EngineState) -> EngineState:
        return completed(self._setup, idle(state))

    def _to_use(self, state: EngineState, params: optax.Params | None) -> Variables:
        check_state(state)
        if params is not None:
            return Variables(params, state.model_state)
        return inference_variables(self._setup.hooks, with_chosen_params(state))

    def _evaluate(
        self, state: EngineState, batch: Batch, index: int = 0, keep_outputs: bool = False
    ) -> Learned:
        chosen = with_chosen_params(state)
        return self._programs.evaluate(chosen, batch, index, keep_outputs=keep_outputs)

    def _load(self, state: EngineState, batch: object, *, training: bool = True) -> Batch:
        check_state(state)
        return self._loading.placed(as_arrays(batch), state, training=training)
