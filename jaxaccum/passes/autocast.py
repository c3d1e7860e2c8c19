"""Mixed precision chosen per operation, with no change to the model."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util
from jax.typing import DTypeLike

from jaxaccum.base import arguments, compat, jaxprs, nnx_objects
from jaxaccum.base.compat import Equation, Jaxpr
from jaxaccum.passes import products
from jaxaccum.passes.products import FULL_PRECISION_SCOPE, Caster, Policy
from jaxaccum.passes.segments import recomputing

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


# The parameters that hold the bodies of each higher-order primitive. Others, such as linear
# solvers and kernels, run unchanged.
_BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "checkpoint": ("jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}

# JAX compiles by the identity of a jaxpr, so the same body must give the same rewritten body.
_cache: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run_in_half(thunk: Callable[[], Any], policy: Policy) -> Any:
    """Traces `thunk`, rewrites it and runs it. Results that are not arrays pass through."""
    with compat.with_open_bodies():
        jaxpr, rebuild = jaxprs.trace(thunk)
        rewritten = _rewrite(jaxpr, policy)
    return rebuild(core.jaxpr_as_fun(rewritten)())


def _rewrite(jaxpr: Jaxpr, policy: Policy) -> Jaxpr:
    """The new jaxpr, or the same object if nothing changes."""
    body, caster = compat.open_jaxpr(jaxpr), Caster(policy.dtype)
    equations: list[Equation] = []
    if not policy.is_recomputed:
        caster.note_inputs(body)
    for eqn in body.eqns:
        if products.stays_as_written(eqn):
            equations.append(eqn)
        elif products.is_cast(eqn, policy):
            equations += caster.rewrite(eqn)
        else:
            equations.append(_with_params(eqn, _new_bodies(eqn, policy)))
    if _same(equations, body.eqns):
        return jaxpr
    return compat.replaced(jaxpr, eqns=recomputing(equations, body.outvars, caster.results))


def _cached(jaxpr: Jaxpr, policy: Policy) -> Jaxpr:
    known = _cache.setdefault(jaxpr, {})
    if policy not in known:
        new = _rewrite(jaxpr, policy)
        known[policy] = None if new is jaxpr else new  # An entry with its own key is never freed.
    return jaxpr if known[policy] is None else known[policy]


def _same(new: Any, old: Any) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old))


def _with_params(eqn: Equation, params: dict[str, Any]) -> Any:
    if _same(params.values(), [eqn.params[name] for name in params]):
        return eqn
    return eqn.replace(params={**eqn.params, **params})


def _new_bodies(eqn: Equation, policy: Policy) -> dict[str, Any]:
    params: dict[str, Any] = {}
    if eqn.primitive.name in ("remat2", "scan"):
        policy = policy._replace(is_recomputed=eqn.primitive.name == "remat2")
    for name in _BODIES.get(eqn.primitive.name, ()):
        old = eqn.params[name]
        bodies = old if isinstance(old, tuple) else (old,)
        new = tuple(_cached(body, policy) for body in bodies)
        if not _same(new, bodies):
            params[name] = new if isinstance(old, tuple) else new[0]
    # A custom rule follows its function. Where that has no product, as with ReLU or a gradient
    # clip, the rule stays exactly as written.
    if params and eqn.primitive.name.startswith("custom_"):
        for name in eqn.params.keys() & {"jvp_jaxpr_fun", "fwd_jaxpr_thunk"}:
            params[name] = _rewriting_result(eqn.params[name], policy)
        if "bwd" in eqn.params:
            params["bwd"] = _running_in_half(eqn.params["bwd"], policy)
    return params


def _wrapped(fn: Callable[..., Any], rule: Any) -> Any:
    return linear_util.wrap_init(fn, debug_info=rule.debug_info)


def _rewriting_result(rule: Any, policy: Policy) -> Any:
    def traced_rule(*args: Any) -> tuple[Any, ...]:
        with compat.with_open_bodies():
            jaxpr, *rest = rule.call_wrapped(*args)
            return _cached(jaxpr, policy), *rest

    return _wrapped(traced_rule, rule)


def _running_in_half(rule: Any, policy: Policy) -> Any:
    return _wrapped(lambda *args: run_in_half(lambda: rule.call_wrapped(*args), policy), rule)
