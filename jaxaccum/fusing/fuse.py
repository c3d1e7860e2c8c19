"""`fuse`, the entry point."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxaccum.base import arguments, control, jaxprs, nnx_objects, trees
from jaxaccum.fusing import obstacles, rewriting

P = ParamSpec("P")
R = TypeVar("R")

_NOT_JITTED = (
    "fuse saves memory only under jit, so this call runs unfused. Write "
    "jax.jit(jaxaccum.fuse(step), donate_argnums=...), and donate the parameters and the state."
)
_NO_UPDATE = (
    "fuse found no update of a GradientAccumulation in this step, so it saves nothing. Wrap the "
    "optimizer, and fuse the function that both takes the gradient and calls update. The Engine's "
    "steps and a step that is fused already need no fuse."
)


def fuse(step: Callable[P, R]) -> Callable[P, R]:
    """Makes a training step add its gradient to the buffer piece by piece, and never hold it whole.

    Jit the result in the place of `step`, and donate the parameters and the optimizer's state.

    Args:
        step: A function that takes a gradient and passes it to the `update` of a
            `GradientAccumulation`, directly or through Flax. It may be jitted already. NNX objects
            that it changes must be among its arguments.

    Returns:
        A function with the signature and the results of `step`.

    Warns:
        UserWarning: Once, if a gradient has to exist whole, as when the step also logs its norm.
            The message has the cause and the remedy. The results are the step's own all the same.

    Raises:
        ValueError: If an `optax.chain` clips the gradient ahead of the `GradientAccumulation`.

    Example:
        >>> tx = jaxaccum.GradientAccumulation(optax.sgd(1.0), steps=2)
        >>> def step(w, state, x):
        ...     updates, state = tx.update(jax.grad(lambda w: w * x)(w), state, w)
        ...     return optax.apply_updates(w, updates), state
        >>> step = jax.jit(jaxaccum.fuse(step), donate_argnums=(0, 1))
        >>> w, state = jnp.zeros(()), tx.init(jnp.zeros(()))
        >>> for x in 1.0, 3.0:
        ...     w, state = step(w, state, x)
        >>> float(w)
        -2.0
    """
    arguments.function("step", step)
    # A step is traced again for each new shape of its batch.
    warn_once = functools.cache(functools.partial(warnings.warn, stacklevel=2))

    def run(call: Callable[[], Any]) -> Any:
        jaxpr, rebuild = jaxprs.trace(call)
        results, found = rewriting.run_fused(jaxpr, [])
        if not any(map(rewriting.has_addition, jaxprs.Program.of(jaxpr).equations)):
            warn_once(_NO_UPDATE)
        elif found:
            warn_once(obstacles.message(found))
        return rebuild(results)

    @functools.wraps(step, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        if not trees.is_traced(control.hidden_zero()):  # Under jit, every computation is traced.
            warn_once(_NOT_JITTED)
            return step(*args, **kwargs)
        return nnx_objects.call_through(run, step, args, kwargs)

    return fused
