"""Which equations of a jaxpr `autocast` runs in half precision: products, and nothing else.

No element-wise operation is safe in half precision for every input. Near 1, a sigmoid has no digits
left for `1 - sigmoid(x)` or for its own slope, and a sum or a product of moderate values can pass
float16's 65504. So these stay in float32, and `recompute` keeps them out of the residuals.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxaccum.base.compat import Atom, Equation

FULL_PRECISION_SCOPE = "jaxaccum_full_precision"
HEAD_SCOPE = "jaxaccum_head"  # The products of `linear_cross_entropy`.
DONE_SCOPE = "jaxaccum_autocast"  # Of two nested autocasts, the inner one decides.

_PRODUCTS = "dot_general", "conv_general_dilated", "ragged_dot_general"
_FLOATS = {"float32", "float16", "bfloat16"}
# JAX's attention names these for operands in half precision, and means no more than the default.
_PRESETS = jax.lax.DotAlgorithmPreset.BF16_BF16_F32, jax.lax.DotAlgorithmPreset.F16_F16_F32


class Policy(NamedTuple):
    dtype: np.dtype
    only_heads: bool = False
    is_recomputed: bool = False  # Inside a checkpoint, where nothing is kept for the backward pass.


def _is_in(scope: str, eqn: Equation) -> bool:
    return scope in str(eqn.source_info.name_stack)


def stays_as_written(eqn: Equation) -> bool:
    return _is_in(FULL_PRECISION_SCOPE, eqn) or _is_in(DONE_SCOPE, eqn)


def _types(atoms: list[Atom]) -> set[str]:
    return {np.dtype(atom.aval.dtype).name for atom in atoms}


def is_cast(eqn: Equation, policy: Policy) -> bool:
    """Whether `eqn` is a matrix product or a convolution that the policy changes."""
    if eqn.primitive.name not in _PRODUCTS or (policy.only_heads and not _is_in(HEAD_SCOPE, eqn)):
        return False
    operands, results = _types(eqn.invars[:2]), _types(eqn.outvars)
    # With half operands and a float32 result, the backward products would still be float32.
    if not operands | results <= _FLOATS or operands | results == {policy.dtype.name}:
        return False
    precision = eqn.params["precision"]
    defaults = (None, jax.lax.Precision.DEFAULT, *(() if "float32" in operands else _PRESETS))
    if any(p not in defaults for p in (precision if type(precision) is tuple else (precision,))):
        return False
    if eqn.primitive.name != "dot_general":
        return True
    # A product of two vectors is how losses and norms write a sum. One that sums over a single
    # element is element-wise, as that of positions and frequencies is.
    (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
    terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    return terms != 1 and eqn.outvars[0].aval.ndim > len(batched)


def has_wide_result(eqn: Equation) -> bool:
    """Whether a product's result stays float32, which the hardware sums it in anyway.

    Attention scores, which are products with batch axes, and logits grow large and then go through
    an exponential. Half precision would overflow there, or lose the digits that matter.
    """
    if eqn.primitive.name != "dot_general" or _types(eqn.outvars) != {"float32"}:
        return False
    _, (batched, _) = eqn.params["dimension_numbers"]
    was_asked_for = "float32" not in _types(eqn.invars)
    return bool(batched) or was_asked_for or _is_in(HEAD_SCOPE, eqn)
