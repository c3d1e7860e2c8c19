"""Mixed precision chosen per operation, with no change to the model."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxaccum.base import arguments, nnx_objects
from jaxaccum.precision.cast_jaxpr import run_in_half
from jaxaccum.precision.cast_rules import FULL_PRECISION_SCOPE, Policy

P = ParamSpec("P")
R = TypeVar("R")


def half_dtype(name: str, dtype: Any) -> np.dtype:
    if not arguments.is_dtype(dtype) or jnp.dtype(dtype).name not in ("float16", "bfloat16"):
        raise ValueError(
            f"{name} must be float16 or bfloat16, got {arguments.describe(dtype)}. "
            "For float32, leave autocast out."
        )
    return jnp.dtype(dtype)


@overload
def autocast(fn: Callable[P, R], dtype: DTypeLike) -> Callable[P, R]: ...
@overload
def autocast(*, dtype: DTypeLike) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def autocast(fn: Any = None, dtype: Any = None) -> Any:
    """Runs the matrix products and convolutions of `fn` in half precision, backwards too.

    Activations, softmax, norms and losses stay in float32, and arguments, results and gradients
    keep their dtypes. A product with an explicit `precision` above the default is left alone, as
    is anything inside `full_precision`. As under `jit`, `fn` cannot branch on array values.

    Args:
        fn: A model or a loss. NNX modules that it changes must be `fn` itself or among its
            arguments. Leave it out to get a decorator: `@autocast(dtype=jnp.bfloat16)`.
        dtype: `jnp.bfloat16`, or `jnp.float16`, which needs a loss scale.

    Returns:
        A function with the signature of `fn`.

    Example:
        >>> half = jaxaccum.autocast(jnp.matmul, jnp.bfloat16)
        >>> result = half(jnp.full((1, 2), 1.001), jnp.ones((2, 1)))
        >>> result.item(), result.dtype.name
        (2.0, 'float32')
    """
    if dtype is None and arguments.is_dtype(fn):
        raise TypeError("As a decorator, write @autocast(dtype=...), with the keyword.")
    dtype = half_dtype("dtype", dtype)
    if fn is None:
        return functools.partial(autocast, dtype=dtype)
    arguments.function("fn", fn)

    @functools.wraps(fn, updated=())
    def in_half(*args: Any, **kwargs: Any) -> Any:
        return nnx_objects.call_through(
            lambda call: run_in_half(call, Policy(dtype)), fn, args, kwargs
        )

    return in_half


def full_precision(fn: Callable[P, R]) -> Callable[P, R]:
    """Keeps `fn` as it is written when it is called inside `autocast`. Also a decorator.

    Args:
        fn: A part of a model, such as a layer whose results overflow float16.

    Returns:
        A function with the signature of `fn`.

    Example:
        >>> head = jaxaccum.full_precision(jnp.matmul)
        >>> model = jaxaccum.autocast(lambda x: head(x, jnp.ones((2, 1))), jnp.bfloat16)
        >>> round(model(jnp.full((1, 2), 1.001)).item(), 3)
        2.002
    """
    arguments.function("fn", fn)

    @functools.wraps(fn, updated=())
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.named_scope(FULL_PRECISION_SCOPE):
            return fn(*args, **kwargs)

    return marked
