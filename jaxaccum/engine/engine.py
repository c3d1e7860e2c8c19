"""The `Engine`: a model, an optimizer and a criterion, as pure functions over one state."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxaccum.base import arguments, trees
from jaxaccum.base.trees import PyTree
from jaxaccum.checkpoints.states import leaves_of, placed
from jaxaccum.data.batch import as_arrays, as_tuple, pooled_rows, spread_rows
from jaxaccum.data.epochs import Epochs, Loader
from jaxaccum.data.padding import Padding, Shapes
from jaxaccum.data.windows import nonempty
from jaxaccum.engine import models
from jaxaccum.engine.figures import Figures, Finish, as_numbers, finished, host_sum
from jaxaccum.engine.frozen import (
    Frozen,
    trained_part,
    untrained_part,
    warn_if_none_is_frozen,
    with_named,
    with_trained,
)
from jaxaccum.engine.hooks import Hook
from jaxaccum.engine.inference import inference_params, with_chosen_params
from jaxaccum.engine.memory import Memory, measure
from jaxaccum.engine.models.function import Call, Variables
from jaxaccum.engine.models.modes import Modes
from jaxaccum.engine.optimizer import as_accumulation, refuse_accumulation_in
from jaxaccum.engine.passes import Evaluated, Passes
from jaxaccum.engine.programs import Logs, Programs
from jaxaccum.engine.scoring import Scoring, asks_for_params
from jaxaccum.engine.state import EngineState, check_state, idle
from jaxaccum.engine.tasks import Runner
from jaxaccum.fit.loop import Loop
from jaxaccum.fit.options import Options
from jaxaccum.fit.progress import History, Record
from jaxaccum.fit.saver import read_best
from jaxaccum.gradients.contribution import WeightFn
from jaxaccum.gradients.terms import value_of
from jaxaccum.parallel import mesh
from jaxaccum.precision.autocast import half_dtype


class Engine:
    """Trains a model without a hand-written step. The Engine itself never changes.

    A batch is `(inputs, labels)`. Tuples are spread: `outputs = model(*inputs)`, and then
    `criterion(*outputs, *labels)`. A model that names `key`, `train`, `training` or
    `deterministic` among its arguments gets a fresh key and the mode.

    Args:
        model: A function `model(params, *inputs)`, or an NNX, Linen or Equinox module. An Equinox
            model takes one example, and is mapped over the rows with `axis_name="batch"`.
        optimizer: A `GradientAccumulation`, or another optax transformation for `steps=1`.
        criterion: Returns the mean loss of a batch: a number, a `Mean`, or a dict of `Mean`s to be
            added. If it has a keyword-only argument `params`, it gets the parameters there.
        batch_fn: Turns a batch of any other form into `(inputs, labels)`. It is traced.
        keyword_inputs: Passes a dict of inputs as keywords, as in `model(input_ids=...)`. A batch
            may then be one dict, whose entry `"labels"` goes to the criterion.
        weight_fn: Counts the tokens that the loss is the mean of, from the batch as the loader
            gives it. The default is the number of rows. A loss that is a `Mean` needs none.
        metrics_fn: Takes what `criterion` takes, and returns a dict of metrics. A scalar is a
            mean like the loss, a `Mean` has its own count, and any other array is summed.
        finish_metrics: Takes the dict of the loss and the summed metrics on the host, and returns a
            dict of further ones, such as the perplexity.
        train_metrics: Whether training computes the metrics too, and not only evaluation.
        autocast: `jnp.bfloat16` or `jnp.float16`, to run the model under `autocast`.
        microbatch_size: Splits each batch further, as `value_and_grad` does.
        coupled: For a loss that compares rows. Only the model is split, as by `microbatched`, and
            the criterion and the metrics see the outputs for the whole batch, from all devices.
        frozen: The parameters not to train: a function of a path such as `"encoder/0/kernel"`, an
            NNX filter, or booleans shaped like (a prefix of) the parameters. They get no buffer and
            no optimizer state, and are never copied or donated. A frozen layer that is given in
            inference mode stays in it.
        hooks: `Hook`s, which run in this order.
        switch_modes: Whether to put the model in training or inference mode for each pass. With
            `False`, its flags stay as they were given, and so do the defaults of its arguments.
        padding: Pads every batch to one of a few shapes, so that few are compiled.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(0.5), steps=2)
        >>> engine = jaxaccum.Engine(lambda w, x: w * x, tx, lambda y, t: jnp.mean((y - t) ** 2))
        >>> state = engine.init(0.0)
        >>> for target in 2.0, 4.0:
        ...     state, logs = engine.train_step(state, (jnp.ones(1), jnp.array([target])))
        >>> float(state.params), float(logs["loss"]), bool(logs["updated"])
        (3.0, 16.0, True)
    """

    def __init__(
        self,
        model: PyTree,
        optimizer: optax.GradientTransformation,
        criterion: Callable[..., PyTree],
        *,
        batch_fn: Callable[[PyTree], PyTree] | None = None,
        keyword_inputs: bool = False,
        weight_fn: WeightFn | None = None,
        metrics_fn: Callable[..., dict[str, PyTree]] | None = None,
        finish_metrics: Finish | None = None,
        train_metrics: bool = False,
        autocast: DTypeLike | None = None,
        microbatch_size: int | None = None,
        coupled: bool = False,
        frozen: Frozen = None,
        hooks: Sequence[Hook] = (),
        switch_modes: bool = True,
        padding: Padding | None = None,
    ) -> None:
        tx = as_accumulation(optimizer)
        arguments.function("criterion", criterion)
        functions = {
            "batch_fn": batch_fn,
            "weight_fn": weight_fn,
            "metrics_fn": metrics_fn,
            "finish_metrics": finish_metrics,
        }
        for name, fn in functions.items():
            arguments.function(name, fn, optional=True)
        if microbatch_size is not None:
            microbatch_size = arguments.positive_int("microbatch_size", microbatch_size)
        elif coupled and tx.mesh is None:
            raise ValueError("coupled=True needs a microbatch_size, or nothing is split.")
        if train_metrics and metrics_fn is None and finish_metrics is None:
            raise ValueError("train_metrics=True needs a metrics_fn or finish_metrics.")
        if not isinstance(hooks, Sequence) or not all(isinstance(hook, Hook) for hook in hooks):
            raise TypeError(f"hooks must be a list of Hooks, got {arguments.describe(hooks)}.")
        self._runner = Runner(
            model=models.adapt(model, Modes(switch_modes, frozen)),
            half_dtype=None if autocast is None else half_dtype("autocast", autocast),
            rows_at_a_time=microbatch_size and tx.layout.rows_each(microbatch_size),
            coupled=coupled,
            keyword_inputs=keyword_inputs,
            frozen=frozen,
            hooks=tuple(hooks),
            shapes=Shapes(padding, weight_fn),
        )
        self._scoring = Scoring(
            criterion=criterion,
            batch_fn=batch_fn,
            weight_fn=weight_fn,
            metrics_fn=metrics_fn,
            keyword_inputs=keyword_inputs,
        )
        self._passes = Passes(
            tx=tx,
            runner=self._runner,
            scoring=self._scoring,
            train_metrics=train_metrics,
            finish_metrics=finish_metrics,
        )
        self._programs = Programs(self._passes)

    def init(
        self,
        params: PyTree = None,
        *,
        model_state: PyTree = None,
        batch: PyTree = None,
        key: jax.Array | None = None,
        trained_params: Mapping[str, PyTree] | None = None,
    ) -> EngineState:
        """Makes the first state. It shares the frozen parameters, and has copies of the rest.

        Args:
            params: The parameters, or a Linen module's variables. NNX and Equinox models have their
                own.
            model_state: For a function or an Equinox model that takes `state=` and returns
                `(outputs, new_state)`, the first state.
            batch: An example batch, from which a Linen module makes its variables.
            key: Seeds that, and the keys that the model gets. The default is seed 0.
            trained_params: Values for the trained parameters, as from `get_trained_params`.
        """
        tx, runner, sharing = self._passes.tx, self._runner, self._programs.sharing
        init_key, key = jax.random.split(jax.random.key(0) if key is None else key)
        call = None
        if batch is not None:
            inputs = as_tuple(self._scoring.pair(as_arrays(batch)).inputs)
            call = Call.of(inputs, as_keywords=runner.keyword_inputs)
        variables = runner.model.init(Variables(params, model_state), call, init_key)
        if arguments.has_fp8_statistics(variables):
            raise ValueError(arguments.FP8_PROBLEM)
        warn_if_none_is_frozen(variables.params, variables.state, runner.frozen)
        if trained_params is not None:
            loaded = with_named(trained_part(variables.params, runner.frozen), trained_params)
            variables = variables._replace(params=with_trained(loaded, variables.params))
        params, model_state = self._own_copy(variables)
        params = mesh.replicate_loose(params, tx.mesh)
        trained = trained_part(params, runner.frozen)
        if not jax.tree.leaves(trained):
            raise ValueError("There is nothing to train: no floating-point parameter is unfrozen.")
        opt_state = tx.init(trained)
        refuse_accumulation_in(opt_state.inner_state)

        def first_state_of(hook: Hook) -> PyTree:
            if sharing.shares_with(hook):
                return with_trained(_copied(hook.init(sharing.trained(params))), params)
            return _copied(hook.init(params))

        hook_states = tuple(map(first_state_of, runner.hooks))
        state = EngineState(params, model_state, opt_state, key, hook_states)
        return sharing.joined(*sharing.parted(mesh.replicate_loose(state, mesh.mesh_of(params))))

    def get_model(self, state: EngineState) -> PyTree:
        """The trained model in evaluation mode, as a copy that shares the frozen parameters.

        That is a module for NNX, the variables for Linen, the model for Equinox (paired with its
        state if it has one), and a function of the inputs for a function. Under a schedule-free
        optimizer it has the averaged parameters, which evaluation uses too.
        """
        check_state(state)
        params = inference_params(with_chosen_params(state))
        return self._runner.model.export(self._own_copy(Variables(params, state.model_state)))

    def get_trained_params(self, state: EngineState) -> dict[str, np.ndarray]:
        """The parameters that are not frozen, by their paths, as `safetensors` saves them.

        They are those of `get_model`. `init(trained_params=...)` takes them back.
        """
        check_state(state)
        trained = trained_part(inference_params(with_chosen_params(state)), self._runner.frozen)
        return {leaf.path: np.asarray(leaf.array) for leaf in leaves_of(trained, {})}

    def get_best_model(self, state: EngineState, checkpoint_dir: str | os.PathLike[str]) -> PyTree:
        """As `get_model`, for the checkpoint that `fit` kept in that folder under `keep_best`.

        `state` is any state of this Engine, and gives only the structure and the devices.
        """
        check_state(state, allow_donated=True)
        best = read_best(checkpoint_dir, state, self._programs.sharing.parted(state).base)
        variables = Variables(inference_params(best), best.model_state)
        return self._runner.model.export(
            placed(variables, Variables(state.params, state.model_state))
        )

    def total_updates(self, loader: Loader, epochs: int, *, remainder: str | None = None) -> int:
        """The number of updates that `fit` makes in so many epochs, for sizing a schedule.

        It assumes that no window is skipped. A loader without a length is read through to count it.
        """
        tx = self._passes.tx
        epochs = arguments.positive_int("epochs", epochs)
        return Epochs.of(loader, tx.steps, remainder).total_updates(tx, epochs)

    def memory(self, state: EngineState, batch: PyTree) -> Memory:
        """Compiles what `fit` would run, and tells what it needs on each device.

        The state and the batch may consist of `jax.ShapeDtypeStruct`s, as from
        `jax.eval_shape(engine.init, params)`. Their shardings say which devices to compile for.

        Returns:
            The bytes in `.total`. Print the result to see what takes them.
        """
        return measure(self._programs, idle(state), self._load(batch))

    def train_step(
        self, state: EngineState, batch: PyTree, *, flush: chex.Numeric = False
    ) -> tuple[EngineState, Logs]:
        """Takes one compiled micro-step. `state` is donated, so go on with the one returned.

        The logs hold the micro-batch's unscaled `"loss"`, its terms and training metrics, the
        fields of `Report`, and the hyperparameters under `optax.inject_hyperparams`.
        """
        step = self._programs.train(idle(state), self._load(batch), flush, keep_outputs=False)
        return step.state, step.all_logs

    def eval_step(self, state: EngineState, batch: PyTree) -> Logs:
        """The `"loss"`, the `"weight"` and the metrics of one batch, in evaluation mode."""
        tally, weight, _ = self._evaluate(state, self._load(batch, for_evaluation=True))
        figures = {"loss": tally.loss(jnp, 0), **tally.figures(jnp, 0), "weight": weight}
        return finished(figures, self._passes.finish_metrics)

    def evaluate(self, state: EngineState, loader: Iterable[PyTree]) -> Figures:
        """The loss and the metrics over a whole loader, and its total weight."""
        batches = (self._load(x, for_evaluation=True) for x in nonempty(loader, "eval_loader"))
        results = [self._evaluate(state, batch) for batch in batches]
        tally = host_sum([result.tally for result in results])
        weight = np.sum(jax.device_get([result.weight for result in results]), dtype=float)
        figures = {"loss": tally.loss(np, np.nan), **tally.figures(np, np.nan), "weight": weight}
        return as_numbers(finished(as_numbers(figures), self._passes.finish_metrics))

    def forward(self, state: EngineState, *inputs: PyTree, training: bool = True) -> PyTree:
        """The model's outputs. In training, dropout is that of the next `backward`."""
        check_state(state)
        return self._programs.forward(
            with_chosen_params(state), self._load_as_it_is(inputs), training
        )

    def calc_loss(self, outputs: PyTree, labels: PyTree, *, params: PyTree = None) -> jax.Array:
        """The unscaled `criterion(*outputs, *labels)`, as one number."""
        if params is None and asks_for_params(self._scoring.criterion):
            raise TypeError("The criterion takes the parameters, so pass params=state.params.")
        return value_of(self._scoring.loss(params, outputs, as_arrays(labels)))

    def backward(self, state: EngineState, batch: PyTree) -> tuple[EngineState, jax.Array]:
        """Runs forward and backward. Returns a state with gradients for `step`, and the loss."""
        changes, loss = self._programs.backward(idle(state), self._load(batch))
        return state._replace(**changes), loss

    def backward_by_grad(self, state: EngineState, batch: PyTree, cotangent: PyTree) -> EngineState:
        """Like `backward`, from the unscaled cotangent that a mean loss gives the outputs."""
        loaded = self._load_as_it_is((batch, cotangent))
        return state._replace(**self._programs.backward_by_grad(idle(state), *loaded))

    def step(self, state: EngineState, *, flush: chex.Numeric = False) -> tuple[EngineState, Logs]:
        """Accumulates the gradients of `backward`, and updates if the window closes. Donates."""
        check_state(state)
        if state.pending is None:
            raise ValueError("step has no gradients. Call backward or backward_by_grad before it.")
        step = self._programs.step(self.zero_grad(state), state.pending, flush)
        return step.state, step.all_logs

    def zero_grad(self, state: EngineState) -> EngineState:
        """Drops gradients that `step` has not taken. To discard the open window, use `reset`."""
        check_state(state)
        return state._replace(pending=None)

    def forward_backward_step(
        self,
        state: EngineState,
        data_iter: Iterator[PyTree],
        forward_only: bool = False,
        return_loss: bool = True,
    ) -> tuple[EngineState, tuple[PyTree, PyTree, PyTree]]:
        """Loads one batch and trains on it as `train_step` does, or evaluates if `forward_only`.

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
        idle(state)  # Before a batch is taken, which an error would lose.
        batch = self._load(next(data_iter), for_evaluation=forward_only)
        inputs, labels = self._scoring.pair(batch)
        if not return_loss:
            return state, (self.forward(state, *as_tuple(inputs), training=False), None, None)
        if forward_only:
            result = self._evaluate(state, batch, keep_outputs=True)
            return state, (result.outputs, labels, result.tally.loss(jnp, 0))
        step = self._programs.train(state, batch, False, keep_outputs=True)
        return step.state, (step.outputs, labels, step.logs["loss"])

    def fit(
        self,
        state: EngineState,
        loader: Loader,
        *,
        epochs: int | None = None,
        updates: int | None = None,
        remainder: str | None = None,
        eval_loader: Iterable[PyTree] | None = None,
        eval_every: int | None = None,
        callback: Callable[[Record], object] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 100,
        keep_checkpoints: int | None = 2,
        save_frozen: bool = True,
        keep_best: str | None = None,
        best_mode: str = "min",
        max_consecutive_skips: int | None = 50,
        progress: bool = True,
    ) -> tuple[EngineState, History]:
        """Trains for so many epochs or updates, whichever ends first. `state` is donated.

        If an exception or Ctrl-C ends the run, the exception has the latest `state` and `history`
        as attributes. Ctrl-C and SIGTERM also save a checkpoint first.

        Args:
            state: The state to start from.
            loader: An iterable of micro-batches, `windows` over one, or a function from the epoch's
                number to one. To resume exactly, an epoch must repeat its order.
            epochs: The length of the run in epochs. The default is 1, unless `updates` is given.
            updates: Its length in updates, over as many epochs as that takes.
            remainder: As for `windows`. The default is `"flush"`.
            eval_loader: Evaluated after each epoch, and at the end.
            eval_every: Evaluates after so many updates instead of after each epoch.
            callback: Gets a dict of numbers for each closed window and for each evaluation.
            checkpoint_dir: A folder for checkpoints, which are written in the background. If it
                holds one, the run resumes from there, and `epochs` and `updates` count from its
                original start.
            checkpoint_every: The number of updates between checkpoints. One is saved at the end.
            keep_checkpoints: How many of the latest checkpoints to keep. `None` keeps all.
            save_frozen: With `False`, checkpoints hold only a checksum of each frozen parameter,
                and resuming with other values there is an error.
            keep_best: Also keeps the checkpoint with the best value of this evaluation metric, such
                as `"eval_loss"`, for `get_best_model`.
            best_mode: Whether the best value is the `"min"` or the `"max"`.
            max_consecutive_skips: Raises `FloatingPointError` after so many skipped windows in a
                row. `None` never does.
            progress: Whether to show a progress bar.

        Returns:
            The last state, and a history: a dict of lists with an entry for each closed window.
        """
        options = Options(
            epochs=1 if epochs is None and updates is None else epochs,
            updates=updates,
            eval_loader=eval_loader,
            eval_every=eval_every,
            callback=callback,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            save_frozen=save_frozen,
            keep_best=keep_best,
            best_mode=best_mode,
            max_consecutive_skips=max_consecutive_skips,
            progress=progress,
        )
        epochs_of = Epochs.of(loader, self._passes.tx.steps, remainder)
        return Loop(self._programs, self._place, self.evaluate, epochs_of, options).run(state)

    def _own_copy(self, variables: Variables) -> Variables:
        """Copies what a step would donate, so that the originals stay as they are."""
        trained = self._programs.sharing.trained(variables.params)
        base = jax.tree.map(_strongly_typed, untrained_part(variables.params, trained))
        return Variables(with_trained(_copied(trained), base), _copied(variables.state))

    def _evaluate(self, state: EngineState, batch: PyTree, keep_outputs: bool = False) -> Evaluated:
        check_state(state)
        return self._programs.evaluate(with_chosen_params(state), batch, keep_outputs)

    def _load(self, batch: PyTree, *, for_evaluation: bool = False) -> PyTree:
        return self._place(as_arrays(batch), for_evaluation=for_evaluation)

    def _place(self, batch: PyTree, *, for_evaluation: bool = False) -> PyTree:
        spread, tx = pooled_rows if for_evaluation else spread_rows, self._passes.tx
        return spread(self._runner.shapes.padded(batch), tx.mesh, tx.mesh_axis)

    def _load_as_it_is(self, arrays: PyTree) -> PyTree:
        """Without padding, for calls in which the user sees the model's outputs."""
        return spread_rows(as_arrays(arrays), self._passes.tx.mesh, self._passes.tx.mesh_axis)


def _copied(tree: PyTree) -> PyTree:
    """New arrays, strongly typed so that the first step compiles like the later ones."""
    return jax.tree.map(jnp.copy, trees.cast_like(tree, tree))


def _strongly_typed(x: PyTree) -> PyTree:
    return x if isinstance(x, jax.Array) and not x.weak_type else trees.cast_like(x, x)
