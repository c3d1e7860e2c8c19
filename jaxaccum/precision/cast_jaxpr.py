"""Rewrites a jaxpr so that the products chosen by `cast_rules` run in half precision.

Each gets its operands cast down and its result cast back up, so every variable
keeps its type. Loops, branches and custom rules then need only their bodies replaced, and XLA
removes the casts that cancel.
"""

import weakref
from collections.abc import Callable
from typing import Any

from jax.extend import core, linear_util

from jaxaccum.base import compat, jaxprs
from jaxaccum.base.compat import Equation, Jaxpr
from jaxaccum.precision import cast_rules
from jaxaccum.precision.cast_rules import Policy
from jaxaccum.precision.products import Caster
from jaxaccum.precision.recompute import recomputing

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
        if cast_rules.stays_as_written(eqn):
            equations.append(eqn)
        elif cast_rules.is_cast(eqn, policy):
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
