"""Adds the results of a backward pass to their sums, without ever holding a result whole.

A gradient is usually itself a sum: of the uses of a tied weight, of a scan's passes, of the rows
that an embedding looked up. This module walks the backward pass's jaxpr from its results, and gives
each such term a *place* in the sum that it belongs to. Then it runs the jaxpr, and adds each term
at its place as soon as it exists.

Only a variable that nothing else reads gets a place, and only the equations in `_RULES` are taken
apart. Any other result is computed as written and then added, which is always right.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxaccum.base import compat, control
from jaxaccum.base.compat import Atom, Equation, Jaxpr
from jaxaccum.base.totals import weighted
from jaxaccum.base.trees import PyTree
from jaxaccum.jaxpr import interpreter, primitives
from jaxaccum.jaxpr.interpreter import Program, Scope, Values
from jaxaccum.passes.fuse.slots import Block, Entry, Place, Rearranged, Sum, Sums

Places = list[Place | None]
_KEEPING_ZEROS = primitives.HANDING_ON | primitives.RESHAPING


def add_results(sums: list[Sum], program: Program, scope: Scope) -> list[jax.Array]:
    """Runs `program`, and returns each sum with its factor times the result of its index added.

    Any further results are left in `scope`. A factor of 0 adds nothing, even if a result is NaN.
    """
    totals = Sums(dict(enumerate(sums)), control.hidden_zero())
    places: Places = [
        Place(
            index,
            takes_one_term=total.array.dtype.itemsize < 4,
            is_for_bfloat16=result.aval.dtype == jnp.bfloat16,
        )
        for index, (total, result) in enumerate(zip(sums, program.results))
    ]
    _run(program, scope, places, totals)
    return list(totals.arrays.values())


class Split(NamedTuple):
    """How an equation's results are added without being made.

    The operands that have a place in `terms` are added there. `add_rest` adds whatever else the
    results consist of, and returns those results that have no place, and None for the others.
    """

    terms: Places
    add_rest: Callable[[Values, Sums], Values] = lambda operands, sums: [None]
    in_body: Places | None = None  # The places of its body's results, if it has a body.


class Plan(NamedTuple):
    places: dict[core.Var, Place]
    splits: dict[int, Split]  # By the id of the equation.
    zeros: set[core.Var]


def plan_for(program: Program, result_places: Places) -> Plan:
    """Follows the places of the results back through the equations that can be taken apart."""
    atoms = [*program.results, *(atom for eqn in program.equations for atom in eqn.invars)]
    readers = collections.Counter(interpreter.variables(atoms))
    plan = Plan({}, {}, set())
    for eqn in program.equations:
        if eqn.primitive.name in _KEEPING_ZEROS and _is_zero(eqn.invars[0], plan.zeros):
            plan.zeros.update(eqn.outvars)

    def assign(atoms: Sequence[Atom], places: Places) -> None:
        for atom, place in zip(atoms, places):
            if place is not None and isinstance(atom, core.Var) and readers[atom] == 1:
                plan.places[atom] = place

    assign(program.results, result_places)
    for eqn in reversed(program.equations):
        places, rule = [plan.places.get(var) for var in eqn.outvars], _RULES.get(eqn.primitive.name)
        if not any(places) or not _has_only_arrays(eqn):
            continue
        if eqn.outvars[0] in plan.zeros:
            plan.splits[id(eqn)] = Split([])
        elif rule and (split := rule(eqn, places, plan.zeros)):
            plan.splits[id(eqn)] = split
            assign(eqn.invars, split.terms)
    return plan


def _run(program: Program, scope: Scope, result_places: Places, sums: Sums) -> Values:
    """Adds the results that have a place to `sums`. Returns the others, and None for those."""
    plan = plan_for(program, result_places)

    def apply(eqn: Equation, operands: Values) -> Values:
        if split := plan.splits.get(id(eqn)):
            return split.add_rest(_add_placed(operands, split.terms, sums), sums)
        results = interpreter.as_written(eqn, operands)
        return _add_placed(results, [plan.places.get(var) for var in eqn.outvars], sums)

    scope.run(program.equations, apply)
    return _add_placed(scope.read(program.results), result_places, sums)


def _run_body(body: Jaxpr, operands: Values, result_places: Places, sums: Sums) -> Values:
    return _run(Program.of(body), Scope.of(body, operands), result_places, sums)


def _add_placed(values: Values, places: Places, sums: Sums) -> Values:
    """Adds the values that have a place, and leaves None in their stead."""
    remaining = list(values)
    for index, place in enumerate(places):
        if place is not None and values[index] is not None:
            sums.add(place, values[index])
            remaining[index] = None
    return remaining


def _is_zero(atom: Atom, zeros: set[core.Var]) -> bool:
    return not np.asarray(atom.val).any() if isinstance(atom, core.Literal) else atom in zeros


def _has_only_arrays(eqn: Equation) -> bool:
    """False if the equation reads or makes a reference or a token."""
    return all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))


def _takes_many_terms(place: Place | None) -> bool:
    return place is not None and not place.takes_one_term


def _laid_out_alike(a: Atom, b: Atom) -> bool:
    return a.aval.shape == b.aval.shape and a.aval.sharding.spec == b.aval.sharding.spec


def _is_sharded(atom: Atom) -> bool:
    """Whether Explicit axes split `atom`. JAX then refuses many ways to address a part of it."""
    return any(axes is not None for axes in atom.aval.sharding.spec)


def _addition(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    broadcasts = not all(_laid_out_alike(atom, eqn.outvars[0]) for atom in eqn.invars)
    return None if broadcasts or not _takes_many_terms(places[0]) else Split(places * 2)


def _cast(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    """Terms are widened as they are added, so a cast to a wider float can be left out.

    So can the rounding of a bfloat16 parameter's float32 gradient, which has the same range.
    """
    (place,), (old,), (new,) = places, eqn.invars, eqn.outvars
    floats = all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in (old, new))
    if place is None or not floats or not _laid_out_alike(old, new):
        return None
    rounds = (old.aval.dtype, new.aval.dtype) == (jnp.float32, jnp.bfloat16)
    widens = old.aval.dtype == new.aval.dtype or old.aval.dtype.itemsize < new.aval.dtype.itemsize
    return Split(places) if widens or (rounds and place.is_for_bfloat16) else None


def _rearrangement(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    (place,), operand = places, eqn.invars[0]
    if place is None or operand.aval.size != eqn.outvars[0].aval.size or len(eqn.invars) > 1:
        return None
    if eqn.primitive.name == "reshape" and any(map(_is_sharded, (operand, *eqn.outvars))):
        return None
    return Split([place.then(Rearranged(lambda x: compat.bind(eqn, [x]), operand.aval))])


def _scatter(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    """The gradient of a lookup: its rows go straight into the sum."""
    (place,) = places
    if place is None or place.takes_one_term or any(map(_is_sharded, (*eqn.invars, *eqn.outvars))):
        return None
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    options = {name: eqn.params[name] for name in names}

    def add_rows(operands: Values, sums: Sums) -> Values:
        _, indices, rows = operands
        part, total = sums.get(place), sums.by_index[place.sum_index]
        terms = weighted(total.admitted(jnp.asarray(rows, part.dtype)), total.factor, sums.zero)
        sums.put(place, jax.lax.scatter_add(part, indices, terms, **options))
        return [None]

    return Split([place, None, None], add_rows)


def _block_in_zeros(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    """The gradient of a slice, which is a `pad` if static and otherwise an update of zeros."""
    (place,), is_pad = places, eqn.primitive.name == "pad"
    block_at, background_at = (0, 1) if is_pad else (1, 0)
    padding = eqn.params["padding_config"] if is_pad else ()
    if place is None or not _is_zero(eqn.invars[background_at], zeros):
        return None
    if any(min(before, after) < 0 or gaps for before, after, gaps in padding):
        return None
    if any(map(_is_sharded, (*eqn.invars, *eqn.outvars))):
        return None

    def add_block(operands: Values, sums: Sums) -> Values:
        start = [int(before) for before, _, _ in padding] if is_pad else operands[2:]
        block = operands[block_at]
        sums.add(place.then(Block(start, jnp.shape(block))), block)
        return [None]

    return Split([], add_block)


def _jit(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    """Runs the body in line, unless that would lose the shardings that the call asks for."""
    if not interpreter.is_plain_jit(eqn):
        return None
    body = eqn.params["jaxpr"]
    return Split([], lambda operands, sums: _run_body(body, operands, places, sums), places)


def _checkpoint(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    """Runs the body in line, behind the barrier that stops XLA from reusing the forward pass."""
    guarded = eqn.params["differentiated"] and eqn.params["prevent_cse"]
    flags = guarded if isinstance(guarded, tuple) else (guarded,) * len(eqn.invars)

    def run_body(operands: Values, sums: Sums) -> Values:
        # The forward pass cannot share a loop's own entries, and a barrier would copy them.
        entries = set(map(id, sums.entries))
        guards = [flag and id(x) not in entries for x, flag in zip(operands, flags)]
        held = iter(control.barrier([x for x, guard in zip(operands, guards) if guard]))
        operands = [next(held) if guard else x for x, guard in zip(operands, guards)]
        return _run_body(eqn.params["jaxpr"], operands, places, sums)

    return Split([], run_body, places)


def _scan(eqn: Equation, places: Places, zeros: set[core.Var]) -> Split | None:
    """Carries the sums through the loop, so that each pass adds its own terms.

    A stacked result is added entry by entry. A carry that is only added to is not carried at all.
    """
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    constant_count, carry_count = compat.scan_counts(eqn)
    carry_places, stack_places = places[:carry_count], places[carry_count:]
    if not length:
        return None

    # An old carry reaches its new one's probe only if the body reads it once, as a plain term.
    old_carries = compat.open_jaxpr(body).invars[constant_count:][:carry_count]
    probes = [
        Place(i) if _takes_many_terms(place) else None for i, place in enumerate(carry_places)
    ]
    reached = plan_for(Program.of(body), probes).places
    summed = [
        place if probe and reached.get(old) is probe else None
        for old, probe, place in zip(old_carries, probes, carry_places)
    ]
    uses = collections.Counter(place.sum_index for place in summed + stack_places if place)

    # A sum must not be rearranged in every pass, so the loop takes its part of the sum beforehand.
    # If other terms go to the same sum meanwhile, a stack is added after the loop instead.
    parts = {index: Place(index) for index in uses}

    def within_loop(place: Place | None) -> Place | None:
        if place and place.is_rearranged and uses[place.sum_index] == 1:
            parts[place.sum_index] = place
            return dataclasses.replace(place, steps=())
        return place

    summed_in_loop = list(map(within_loop, summed))
    in_loop = [None if x and x.is_rearranged else x for x in map(within_loop, stack_places)]

    def run_loop(operands: Values, sums: Sums) -> Values:
        constants, rest = operands[:constant_count], operands[constant_count:]

        def one_pass(carried: PyTree, scanned: PyTree) -> tuple[PyTree, Values]:
            (arrays, carry), (position, entries) = carried, scanned
            # Unless XLA sees one opaque position, it reads and writes an entry in two kernels.
            (position,) = control.barrier([position])
            inner = sums.for_pass(arrays, position, entries if eqn.params["unroll"] == 1 else ())
            entry_places = [place and place.then(Entry(position)) for place in in_loop]
            results = _run_body(
                body, [*constants, *carry, *entries], summed_in_loop + entry_places, inner
            )
            return (inner.arrays, results[:carry_count]), results[carry_count:]

        (arrays, carry), stacks = jax.lax.scan(
            one_pass,
            ({index: sums.get(part) for index, part in parts.items()}, rest[:carry_count]),
            (jnp.arange(length), rest[carry_count:]),
            reverse=eqn.params["reverse"],
            unroll=eqn.params["unroll"],
        )
        for index, part in parts.items():
            sums.put(part, arrays[index])
        return _add_placed([*carry, *stacks], places, sums)

    return Split([None] * constant_count + summed, run_loop, summed_in_loop + in_loop)


_RULES: dict[str, Callable[[Equation, Places, set[core.Var]], Split | None]] = {
    "add_any": _addition,
    "add": _addition,
    "convert_element_type": _cast,
    "transpose": _rearrangement,
    "reshape": _rearrangement,
    # These three only where they keep every element, as on a replica's own slice.
    "broadcast_in_dim": _rearrangement,
    "squeeze": _rearrangement,
    "slice": _rearrangement,
    "scatter-add": _scatter,
    "pad": _block_in_zeros,
    "dynamic_update_slice": _block_in_zeros,
    "jit": _jit,
    primitives.CHECKPOINT: _checkpoint,
    "scan": _scan,
}
