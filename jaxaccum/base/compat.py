"""Every difference between the supported versions of JAX."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import core

_jax: Any = jax  # Which attributes exist depends on the version.

# The classes behind these differ between versions, so they are named here but not checked.
Jaxpr = Any  # With or without its constants.
Equation = Any
Atom = Any  # A variable or a literal.

reshard = getattr(jax, "reshard", None) or _jax.sharding.reshard


def varying_axes(x: object) -> frozenset[Hashable]:
    """The mesh axes over which `shard_map(check_vma=True)` knows that `x` differs."""
    aval = _jax.typeof(x)
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma


def vary(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """Marks `x` as differing over `axes`."""
    missing = tuple(axes - varying_axes(x))
    if not missing:
        return x
    if hasattr(jax.lax, "pcast"):
        return _jax.lax.pcast(x, missing, to="varying")
    return _jax.lax.pvary(x, missing)


def is_traced_array(x: object) -> bool:
    """Whether `x` is a tracer of an array, and not of a reference or a token."""
    return isinstance(x, jax.core.Tracer) and isinstance(jax.typeof(x), jax.core.ShapedArray)


def open_jaxpr(jaxpr: Jaxpr) -> Any:
    """The equations of a jaxpr that may come with constants. From 0.12, the two are one type."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def replaced(jaxpr: Jaxpr, **fields: Any) -> Any:
    """The jaxpr with other `eqns`, `invars` or `outvars`."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(**fields)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(**fields))


def bodies_of(eqn: Equation) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    values = (x for p in eqn.params.values() for x in (p if type(p) is tuple else (p,)))
    return [x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def bind(eqn: Equation, operands: list[Any]) -> Any:
    """Applies an equation's primitive, as `eval_jaxpr` does."""
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    return eqn.primitive.bind(*functions, *operands, **params)


def traced_call(call: Callable[..., object], *args: object) -> Equation:
    """The one equation that `call` traces to. Its parameters differ between versions."""
    (eqn,) = open_jaxpr(jax.make_jaxpr(call)(*args)).eqns
    return eqn


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def manual_axes(eqn: Equation) -> frozenset[Any]:
    """The mesh axes that a `shard_map` maps over."""
    return eqn.params["manual_axes" if "manual_axes" in eqn.params else "newly_manual_axes"]


def has_side_effects(eqn: Equation) -> bool:
    """JAX also records the use of a mesh axis as an effect, in a class that it does not export."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def lines_of(eqn: Equation) -> list[tuple[str, int]]:
    """The files and lines of the calls that made `eqn`, the innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def flax_mismatch(needed_by: str) -> ImportError:
    """For a Flax that fails with this JAX, as 0.11.2 does from JAX 0.11 on."""
    return ImportError(
        f"{needed_by} needs a Flax that works with JAX {jax.__version__}, and the installed one "
        f"does not. Run `pip install --upgrade flax jax=={jax.__version__}`, and restart Python. "
        "Naming JAX's version keeps pip from replacing it."
    )


# From JAX 0.11, these make `checkpoint` and the custom rules primitives that hide their bodies.
HIDING_FLAGS = "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"


@contextlib.contextmanager
def with_open_bodies() -> Iterator[None]:
    """Turns those flags off for what is traced here. They change no result."""
    on = [flag for flag in HIDING_FLAGS if getattr(jax.config, flag, False)]
    for flag in on:
        jax.config.update(flag, False)
    try:
        yield
    finally:
        for flag in on:
            jax.config.update(flag, True)
