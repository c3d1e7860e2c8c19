"""Every difference between the supported versions of JAX."""

from typing import Any

import jax
from jax.extend import core

_jax: Any = jax  # Which attributes exist depends on the version.

HAS_VJP_REFS = jax.__version_info__ >= (0, 10)

reshard = getattr(jax, "reshard", None) or _jax.sharding.reshard


def varying_axes(x: Any) -> frozenset[Any]:
    """The mesh axes over which `shard_map(check_vma=True)` knows that `x` differs."""
    aval = _jax.typeof(x)
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """Marks `x` as differing over `axes`."""
    missing = tuple(axes - varying_axes(x))
    if not missing:
        return x
    if hasattr(jax.lax, "pcast"):
        return _jax.lax.pcast(x, missing, to="varying")
    return _jax.lax.pvary(x, missing)


def open_jaxpr(jaxpr: Any) -> Any:
    """The equations of a jaxpr that may come with constants. From 0.12, the two are one type."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def with_equations(jaxpr: Any, equations: list[Any]) -> Any:
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(eqns=equations)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))
