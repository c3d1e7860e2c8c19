"""Writes api.md from the docstrings. `make docs` runs it."""

import inspect
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import griffe

import jaxaccum

PAGE = pathlib.Path(__file__).with_name("api.md")
INTRODUCTION = """# API

Every public name is in `jaxaccum` itself, apart from those of [`jaxaccum.hub`](hub.md).
The other submodules are private.
[The changelog](../CHANGELOG.md) has the upgrade step for whatever changes.
This page is made from the docstrings, by `make docs`. The examples assume
`import jax, jax.numpy as jnp, optax, jaxaccum`. A bad argument raises a `TypeError` or a
`ValueError` that names it, and each entry lists the other errors."""
SUBJECTS = {
    "[The transform](transform.md)": (
        "GradientAccumulation fuse AccumulationState report Report flush reset accumulate_buffer "
        "clear_buffer from_multisteps"
    ),
    "[Precision](precision.md)": "DynamicLossScale scale_loss autocast full_precision in_bfloat16",
    "[Whole batches](whole-batch.md)": (
        "value_and_grad check_equivalence Equivalence suggest_microbatch_size"
    ),
    "[Memory](memory.md)": "recompute",
    "[Losses](losses.md)": "linear_cross_entropy linear_log_probs microbatched Mean",
    "[Several devices](devices.md)": "per_replica fold_replicas",
    "Flax": "AccumulationCell TrainState",
    "[Training](engine.md)": (
        "windows Windows accumulate_gradient Engine Padding EngineState Hook EMA EarlyStopping"
    ),
    "[Checkpoints](checkpoints.md)": (
        "save_checkpoint restore_checkpoint read_metadata CheckpointError CheckpointNotFoundError"
    ),
}
# Users get, catch or subclass these, and do not call them.
NOT_CALLED = {
    *("AccumulationState", "CheckpointError", "CheckpointNotFoundError", "EngineState"),
    *("Equivalence", "Hook", "Report", "TrainState", "Windows"),
}


def constructor(name: str) -> Callable[..., Any] | None:
    public = getattr(jaxaccum, name)
    if name in NOT_CALLED:
        return None
    return public.__init__ if isinstance(public, type) else public


def methods(name: str) -> dict[str, Any]:
    """The documented methods and properties that jaxaccum gives a class, in their order."""
    public = getattr(jaxaccum, name)
    members = (
        {key: getattr(public, key) for key in vars(public)} if isinstance(public, type) else {}
    )
    return {
        key: member
        for key, member in members.items()
        if (key == "__call__" or not key.startswith("_"))
        and (inspect.isroutine(member) or isinstance(member, property))
        and member.__doc__
        and getattr(member, "fget", member).__module__.startswith("jaxaccum")
    }


def parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    found = inspect.signature(fn).parameters.values()
    return [x.replace(annotation=x.empty) for x in found if x.name != "self"]


def _signature(name: str, fn: Callable[..., Any]) -> str:
    text = str(inspect.Signature(parameters(fn)))
    text = re.sub(r"<class 'flax[\w.]*\.(\w+)'>", r"nnx.\1", text)
    return f"`{name}{text}`"


def _blocks(docstring: str) -> Iterator[str]:
    options = {"returns_named_value": False, "returns_multiple_items": False, "warnings": False}
    for section in griffe.parse_google(griffe.Docstring(docstring), **options):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "admonition":  # An example.
            yield f"```pycon\n{value.description}\n```"
        elif kind == "returns":
            yield f"**Returns.** {_in_one_line(value[0])}"
        elif kind in ("raises", "warns"):
            yield from (f"**{kind.title()}** `{x.annotation}`. {_in_one_line(x)}" for x in value)
        else:
            yield f"**{'Fields' if kind == 'attributes' else 'Arguments'}.**"
            yield "\n".join(f"- `{x.name}`: {_in_one_line(x)}" for x in value)


def _in_one_line(item: Any) -> str:
    return " ".join(item.description.split())


def page() -> str:
    blocks = [INTRODUCTION]
    for subject, names in SUBJECTS.items():
        blocks.append(f"## {subject}")
        for name in names.split():
            blocks.append(f"### {name}")
            if fn := constructor(name):
                blocks.append(_signature(name, fn))
            blocks += _blocks(getattr(jaxaccum, name).__doc__)
            for key, member in methods(name).items():
                blocks.append(f"#### {name}.{key}")
                if not isinstance(member, property):
                    blocks.append(_signature(key, member))
                blocks += _blocks(member.__doc__)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
