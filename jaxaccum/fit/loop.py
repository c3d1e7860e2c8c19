"""The loop behind `Engine.fit`."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp

from jaxaccum.base.trees import PyTree
from jaxaccum.data import windows
from jaxaccum.data.epochs import Epochs
from jaxaccum.data.feed import Feed
from jaxaccum.data.position import Anchor
from jaxaccum.engine import hooks
from jaxaccum.engine.programs import Programs
from jaxaccum.engine.state import EngineState, is_donated
from jaxaccum.fit import interrupts
from jaxaccum.fit.log_reader import LogReader
from jaxaccum.fit.options import Options
from jaxaccum.fit.progress import Bar, Best, History
from jaxaccum.fit.saver import Saver, Snapshot
from jaxaccum.parallel import mesh

logger = logging.getLogger("jaxaccum")


class Loop:
    def __init__(
        self,
        programs: Programs,
        place: Callable[[PyTree], PyTree],
        evaluate: Callable[[EngineState, Iterable[PyTree]], dict[str, float]],
        epochs: Epochs,
        options: Options,
    ) -> None:
        self.programs, self.place, self.evaluate = programs, place, evaluate
        self.epochs, self.options = epochs, options
        self.tx, self.hooks = programs.passes.tx, programs.passes.runner.hooks
        waiting = hooks.overridden(self.hooks, "after_evaluation")
        if waiting and options.eval_loader is None:
            raise ValueError(f"The hook {type(waiting[0]).__name__} needs an eval_loader.")
        self.has_microstep_hook = bool(hooks.overridden(self.hooks, "after_microstep"))
        # Passing a Python bool would copy it to the device for every window.
        self.flags = {flag: jnp.asarray(flag) for flag in (False, True)}
        self.saver = Saver(options, programs.passes, programs.sharing)

    def run(self, state: EngineState) -> tuple[EngineState, History]:
        is_saved = self.options.checkpoint_dir is not None
        with interrupts.deferred(termination=is_saved) as self.interrupts, self.saver.claiming():
            self.state, self.progress, position = self.saver.resume(state)
            self.feed = Feed(self.epochs, position, is_saved=is_saved)
            self.stopped = self._a_hook_stops()
            # How many more micro-batches the open window takes, or None between windows.
            self.room = self._room_in_state() if self.state.opt_state.micro_step else None
            with contextlib.closing(self._new_bar()) as bar:
                skips = int(self.state.opt_state.consecutive_skips)
                passes = self.programs.passes
                finish = passes.finish_metrics if passes.train_metrics else None
                self.reader = LogReader(self.progress, bar, self.options, skips, finish)
                try:
                    self._train()
                except BaseException as error:
                    self._rescue(error)
                    raise
        return self.state, self.progress.history

    def _new_bar(self) -> Bar:
        epochs, totals = self.options.epochs, [self.options.updates]
        if epochs is not None and self.epochs.is_quick_to_count:
            totals.append(self.epochs.total_updates(self.tx, epochs))
        return Bar(
            self.progress.updates,
            min(filter(None, totals), default=None),
            self.programs.passes.scoring.unit,
            visible=self.options.progress and jax.process_index() == 0,
        )

    def _train(self) -> None:
        self.is_unsaved = False
        self._evaluate_if_due()
        if self._finished():
            logger.warning("The run is already finished, after %d updates.", self.progress.updates)
        while not self._finished():
            self._train_in_epoch()
        self.reader.read_all()
        self._evaluate(is_scheduled=False)
        self._save()
        self.saver.wait()
        self.interrupts.check()

    def _train_in_epoch(self) -> None:
        self.feed.begin_epoch()
        while not self._finished():
            anchor = self.feed.anchor_here() if self.room is None else None
            if not self.feed.has(self._batches_needed()):
                self._end_epoch()
                return
            self._take_batch(anchor)
            self._evaluate_if_due()
            if self.saver.is_due(self.progress):
                self._save()
            self.interrupts.check()

    def _batches_needed(self) -> int:
        """Under "drop", a window opens only if the epoch can fill it."""
        steps = self.tx.steps
        if self.epochs.remainder != "drop" or self.room is not None or callable(steps):
            return 1
        return steps

    def _end_epoch(self) -> None:
        self.feed.check_epoch()
        # The window is still open only if the run was stopped just as it read the epoch's end.
        if self.room is not None and self.epochs.remainder == "flush":
            self._close(jnp.float32(jnp.nan), flush=True)
            self._evaluate_if_due()
        if self.options.eval_every is None:
            self._evaluate(is_scheduled=True)
        self.feed.next_epoch()
        self.is_unsaved = True

    def _finished(self) -> bool:
        options = self.options
        out_of_epochs = options.epochs is not None and self.feed.position.epoch >= options.epochs
        out_of_updates = options.updates is not None and self.progress.updates >= options.updates
        return self.stopped or out_of_epochs or out_of_updates

    def _take_batch(self, anchor: Anchor | None) -> None:
        batch = self.place(self.feed.next_batch())
        if not self.tx.keeps_buffer:
            step = self.programs.train(self.state, batch, False, keep_outputs=False)
            self.state = step.state
            self.feed.taken(anchor)
            self.is_unsaved = True
            self.reader.note(step.tally)
            self.reader.add(self.feed.position.epoch, step)
            return
        self.state, loss, tally = self.programs.accumulate(self.state, batch)
        self.reader.note(tally)
        self.feed.taken(anchor)
        self.is_unsaved = True
        # The host counts along, so that it need not ask the device after every micro-step. It
        # starts each count from the window's own length, and never evaluates a schedule itself.
        if self.room is not None:
            self.room -= 1
        else:
            self.room = self._room_in_state() if callable(self.tx.steps) else self.tx.steps - 1
        try:
            # Only an open window looks ahead, and that will use the batch that it finds.
            if self.room <= 0 or (self.epochs.remainder == "flush" and not self.feed.has(1)):
                self._close(loss, flush=self.room > 0)
        finally:  # If the loader fails, the micro-step must still be whole, to be saved.
            if self.has_microstep_hook and not is_donated(self.state):
                self.state = self.programs.after_microstep(self.state, loss)

    def _close(self, loss: jax.Array, *, flush: bool) -> None:
        closed = self.programs.close(self.state, loss, self.flags[flush])
        self.state, self.room = closed.state, None
        self.reader.add(self.feed.position.epoch, closed)

    def _room_in_state(self) -> int:
        window = self.state.opt_state
        return int(window.window_steps) - int(window.micro_step)

    def _evaluate_if_due(self) -> None:
        every = self.options.eval_every
        if every and self.progress.updates // every > self.progress.evaluated_at // every:
            self._evaluate(is_scheduled=True)

    def _evaluate(self, *, is_scheduled: bool) -> None:
        """An evaluation that only the end of a call causes must not change where the run stops."""
        if (loader := self.options.eval_loader) is None:
            return
        self.reader.read_all()
        progress = self.progress
        done_at = progress.evaluated_at if is_scheduled else progress.last_evaluated_at
        if done_at == progress.updates:
            return
        metrics = self.evaluate(self.state, self._interruptible(loader))
        best = self.options.new_best(metrics, progress.best)
        deciding = [] if is_scheduled else hooks.overridden(self.hooks, "should_stop")
        told = tuple(hooks.Hook() if hook in deciding else hook for hook in self.hooks)
        sharing = self.programs.sharing
        own, base = sharing.parted(self.state)
        hook_states = hooks.advance(told, "after_evaluation", own.hook_states, metrics)
        hook_states = mesh.replicate_loose(hook_states, mesh.mesh_of(self.state.params))
        self.state = sharing.joined(own._replace(hook_states=hook_states), base)
        record = progress.add_evaluation(metrics, is_scheduled=is_scheduled)
        self.stopped, self.is_unsaved = self._a_hook_stops(), True
        logger.info("Evaluation: %s%s", record, " A hook ends the run." if self.stopped else "")
        if best is not None:
            self._save(as_best=best)
        self.reader.announce(record)

    def _interruptible(self, loader: Iterable[PyTree]) -> Iterator[PyTree]:
        for batch in windows.nonempty(loader, "eval_loader"):
            self.interrupts.check()
            yield batch

    def _a_hook_stops(self) -> bool:
        return any(hook.should_stop(x) for hook, x in zip(self.hooks, self.state.hook_states))

    def _save(self, *, as_best: Best | None = None) -> None:
        if self.is_unsaved and self.options.checkpoint_dir is not None:
            self.reader.read_all()
            self.saver.save(
                Snapshot(self.state, self.progress, self.feed.current()), as_best=as_best
            )
            self.is_unsaved = False

    def _rescue(self, error: BaseException) -> None:
        """The caller's state was donated, so the exception carries the latest one."""
        if is_donated(self.state):
            return
        vars(error).update(state=self.state, history=self.progress.history)
        error.add_note("The latest state and history are this exception's .state and .history.")
        self.reader.salvage()
        is_interrupt = isinstance(error, KeyboardInterrupt)
        if self.interrupts.is_impatient or not (is_interrupt or self.interrupts.received):
            return
        self._save()
        self.saver.wait()
        if not is_interrupt:  # Ctrl-C reached the loader's workers too, and they failed first.
            interrupt = KeyboardInterrupt()
            vars(interrupt).update(state=self.state, history=self.progress.history)
            raise interrupt from error
