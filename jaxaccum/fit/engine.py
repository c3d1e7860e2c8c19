"""The `Engine`: its micro-steps, and `fit` on top of them."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from jaxaccum.base import arguments
from jaxaccum.checkpoints.states import fetched, placed
from jaxaccum.data.epochs import Epochs, Loader
from jaxaccum.engine.engine import StepwiseEngine
from jaxaccum.engine.inference import for_inference, inference_variables
from jaxaccum.engine.models.function import Variables
from jaxaccum.engine.state import EngineState, check_state
from jaxaccum.fit.evaluation import Evaluation
from jaxaccum.fit.log_reader import Limits
from jaxaccum.fit.loop import Run
from jaxaccum.fit.progress import History, Record
from jaxaccum.fit.resuming import read_best
from jaxaccum.fit.saver import Saver


class Engine(StepwiseEngine):
    """Trains a model without a hand-written step. The Engine itself never changes.

    A batch is `(inputs, labels)`. Tuples are spread: `outputs = model(*inputs)`, and then
    `criterion(*outputs, *labels)`. A model that names `key`, `train`, `training` or
    `deterministic` among its arguments gets a fresh key and the mode.

    In every method, `state` is an `EngineState` and `batch` is one micro-batch as the loader gives
    it. With `flush`, that micro-batch closes its window early. A state that an earlier step has
    used up raises a `ValueError`.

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
            gives it. The default is the count that the loss divides by, or else the number of
            rows.
        metrics_fn: Takes what `criterion` takes, and returns a dict of metrics. A scalar is a
            mean like the loss, a `Mean` has its own count, and any other array is summed.
        finish_metrics: Takes the dict of the loss and the summed metrics on the host, and returns a
            dict of further ones, such as the perplexity.
        train_metrics: Whether training computes the metrics too, and not only evaluation.
        autocast: `jnp.bfloat16` or `jnp.float16`, to run the model under `autocast`. With
            float16, a transform without a loss scale gets a dynamic one that starts at 4,096.
        microbatch_size: Splits each batch further, as `value_and_grad` does.
        coupled: For a loss that compares rows. Only the model is split, as by `microbatched`, and
            the criterion and the metrics see the outputs for the whole batch, from all devices.
        frozen: The parameters not to train: a function of a path such as `"encoder/0/kernel"`, an
            NNX filter, or booleans shaped like (a prefix of) the parameters. They get no buffer and
            no optimizer state, and are never copied or donated. A frozen layer that is given in
            inference mode stays in it. A function or a filter must match something.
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

    def get_best_model(self, state: EngineState, checkpoint_dir: str | os.PathLike[str]) -> Any:
        """As `get_model`, for the checkpoint that `fit` kept in `checkpoint_dir` under `keep_best`.

        `state` is any state of this Engine, and gives only the structure and the devices.

        Raises:
            CheckpointNotFoundError: If the folder has no such checkpoint.
        """
        check_state(state, allow_donated=True)
        best = read_best(checkpoint_dir, self._setup, state)
        best = fetched(for_inference(best))
        variables = inference_variables(self._setup.hooks, best)
        return self._setup.model.export(
            placed(variables, Variables(state.params, state.model_state))
        )

    def total_updates(self, loader: Loader, epochs: int, *, remainder: str | None = None) -> int:
        """The number of updates that `fit` makes in so many `epochs`, for sizing a schedule.

        `loader` and `remainder` are those of `fit`. It assumes that no window is skipped. A loader
        without a length is read through to count it.
        """
        tx = self._setup.tx
        epochs = arguments.positive_int("epochs", epochs)
        return Epochs.of(loader, tx.steps, remainder).total_updates(tx, epochs)

    def fit(
        self,
        state: EngineState,
        loader: Loader,
        *,
        epochs: int | None = None,
        updates: int | None = None,
        remainder: str | None = None,
        eval_loader: Iterable[object] | None = None,
        eval_every: int | None = None,
        callback: Callable[[Record], object] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 100,
        keep_checkpoints: int | None = 2,
        save_frozen: bool = True,
        keep_best: str | None = None,
        best_mode: str | None = None,
        max_consecutive_skips: int | None = 50,
        progress: bool = True,
    ) -> tuple[EngineState, History]:
        """Trains for so many epochs or updates, whichever ends first. `state` is donated.

        If an exception or Ctrl-C ends the run, the exception has the latest `state` and `history`
        as attributes. With a `checkpoint_dir`, the run is saved first, also on SIGTERM.

        Args:
            state: The state to start from.
            loader: An iterable of micro-batches, `windows` over one, or a function from the epoch's
                number to one. Its `set_epoch`, or its sampler's, is called before each epoch.
            epochs: The length of the run in epochs. The default is 1, unless `updates` is given.
            updates: Its length in updates, over as many epochs as that takes.
            remainder: As for `windows`. The default is `"flush"`.
            eval_loader: Evaluated after each epoch, and at the end.
            eval_every: Evaluates after so many updates instead of after each epoch.
            callback: Gets a dict of numbers for each closed window and for each evaluation.
            checkpoint_dir: A folder for checkpoints. If it holds one, the run resumes from there,
                and `epochs` and `updates` count from its original start.
            checkpoint_every: The number of updates between checkpoints. One is saved at the end.
            keep_checkpoints: How many of the latest checkpoints to keep. `None` keeps all.
            save_frozen: With `False`, checkpoints hold only a checksum of each frozen parameter.
            keep_best: Also keeps the checkpoint with the best value of this evaluation metric, such
                as `"eval_loss"`, for `get_best_model`.
            best_mode: Whether the best value is the `"min"` or the `"max"`. A loss, a perplexity
                or an error falls by default, and any other metric needs this.
            max_consecutive_skips: Raises `FloatingPointError` after so many skipped windows in a
                row, or if all of a shorter run's were skipped. `None` never does.
            progress: Whether to show a progress bar.

        Returns:
            The last state and the history, a dict of lists with an entry for each closed window.

        Raises:
            FloatingPointError: After `max_consecutive_skips` skipped windows in a row.
            CheckpointError: If the folder cannot be used, its checkpoint does not fit, `state`
                has trained further than that, or a save fails.
        """
        arguments.function("callback", callback, optional=True)
        run = Run(
            self._programs,
            self._loading,
            Epochs.of(loader, self._setup.tx.steps, remainder),
            Limits(epochs, updates, max_consecutive_skips),
            Evaluation(self.evaluate, eval_loader, eval_every, keep_best, best_mode),
            Saver(self._setup, checkpoint_dir, checkpoint_every, keep_checkpoints, save_frozen),
        )
        return run.train(state, callback, shows_bar=progress)
