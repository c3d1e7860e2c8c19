"""Runs a `transformers` model as a pure JAX function, with a scan over its layers.

The model's own `forward` calls a stand-in for each layer. These note what they are given, and the
last one runs all the layers. Layers that repeat have their weights in stacks, so they compile once.
"""

import copy
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax

from jaxaccum.base import control, trees
from jaxaccum.hub.four_bits import unpacked

Weights = dict[str, Any]  # By the model's own names. A stack has that of its first layer.
Result = tuple[jax.Array, int | None]  # A layer's activations, and `Architecture.results`.


class Call(NamedTuple):
    """What a layer is given, beside the activations."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


class _StandIn(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, forward: Callable[..., object]) -> None:
        super().__init__()
        self.__dict__.update(layer=layer, forward=forward)  # So neither becomes a submodule.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Architecture:
    """All of a model but its weights.

    Attributes:
        shell: The model, with an empty list in the place of its layers.
        path: The name of that list.
        period: After so many layers, the next ones compute the same function of their weights.
        results: For a layer that returns a tuple, its length. The first entry is the activations.
        lora: PEFT's configuration, or `None`.
        source: The folder that it came from.
    """

    shell: Any
    layers: list[Any]
    path: str
    period: int
    results: int | None = None
    lora: Any = None
    tokenizer: Any = None
    generation_config: Any = None
    source: pathlib.Path = pathlib.Path()

    @property
    def stacks(self) -> list[range]:
        """The layers of each stack. Those that do not fill a last period stand alone."""
        whole = len(self.layers) // self.period * self.period
        repeating = [range(first, whole, self.period) for first in range(self.period)]
        return repeating + [range(index, index + 1) for index in range(whole, len(self.layers))]

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's own, with one name for a tied weight."""
        yield from _named_tensors(self.shell)
        for index, layer in enumerate(self.layers):
            yield from ((f"{self.path}.{index}.{name}", x) for name, x in _named_tensors(layer))

    def arrays(self) -> Iterator[tuple[str, list[str]]]:
        """The name of each of the `Weights`, and those of the tensors in it."""
        yield from ((name, [name]) for name, _ in _named_tensors(self.shell))
        for stack in self.stacks:
            for name, _ in _named_tensors(self.layers[stack[0]]):
                names = [f"{self.path}.{index}.{name}" for index in stack]
                yield names[0], names

    def is_stacked(self, name: str) -> bool:
        return name.startswith(f"{self.path}.")

    def logits(self, weights: Weights, inputs: dict[str, Any], key: jax.Array | None) -> jax.Array:
        """With a `key`, the model is in training mode, and its dropout draws from that."""
        calls: list[Call] = []

        def each_layer(index: int, x: jax.Array, call: Call) -> Result:
            calls.append(call)
            is_last = index == len(self.layers) - 1
            return self._layers(weights, x, calls, key) if is_last else x, self.results

        return self._run(weights, inputs, key, each_layer)

    def _run(
        self,
        weights: Weights,
        inputs: dict[str, Any],
        key: jax.Array | None,
        each_layer: Callable[[int, jax.Array, Call], Result],
    ) -> jax.Array:
        env, last = torchax.default_env(), list[object]()

        def forward(index: int, x: Any, *args: object, **kwargs: object) -> object:
            if last and x is not last[-1]:
                raise NotImplementedError("it changes the activations between two layers")
            result, length = each_layer(index, x.jax(), Call(args, kwargs))
            last.append(env.j2t_iso(result))
            return (last[-1], *[None] * (length - 1)) if length else last[-1]

        shell = copy.deepcopy(self.shell)  # A model may keep traced values in its attributes.
        stand_ins = (_StandIn(x, functools.partial(forward, i)) for i, x in enumerate(self.layers))
        shell.train(key is not None).get_submodule(self.path).extend(stand_ins)
        own = {name: weights[name] for name, _ in _named_tensors(self.shell)}
        call = Call((), env.j2t_iso(inputs) | {"use_cache": False})
        logits = _called(shell, own, call, _key_for(key, len(self.layers))).logits.jax()
        if len(last) != len(self.layers):
            raise NotImplementedError("it does not call each of its layers once")
        return logits

    def _layer(
        self, index: int, weights: Weights, x: jax.Array, call: Call, key: jax.Array | None
    ) -> Result:
        own = {name: unpacked(weight) for name, weight in weights.items()}
        call = call._replace(args=(torchax.default_env().j2t_iso(x), *call.args))
        result = _called(self.layers[index].train(key is not None), own, call, key)
        return (result[0].jax(), len(result)) if isinstance(result, tuple) else (result.jax(), None)

    def _layers(
        self, weights: Weights, x: jax.Array, calls: list[Call], key: jax.Array | None
    ) -> jax.Array:
        def scanned(x: jax.Array, stacks: list[range]) -> jax.Array:
            def one_period(x: jax.Array, entries: Any) -> tuple[jax.Array, None]:
                for stack, (index, own) in zip(stacks, entries):
                    x, _ = self._layer(stack[0], own, x, calls[stack[0]], _key_for(key, index))
                return control.in_row_major(x), None

            entries = [(jnp.array(x), _within(f"{self.path}.{x[0]}.", weights)) for x in stacks]
            return jax.lax.scan(one_period, x, entries)[0]

        x = scanned(x, self.stacks[: self.period])
        return scanned(x, rest) if (rest := self.stacks[self.period :]) else x


def taken_apart(module: Any, shape_of: Callable[[torch.Tensor], Any]) -> Architecture:
    """Takes the layers out of `module`, and traces each to see which of them are alike."""
    lists = [(name, x) for name, x in module.named_modules() if isinstance(x, torch.nn.ModuleList)]
    path, found = max(lists, key=lambda each: sum(x.numel() for x in each[1].parameters()))
    layers = list(found)
    del found[:]
    unrolled, forms, lengths = Architecture(module, layers, path, len(layers)), [], []
    given: list[object] = []  # What the layers close over, such as their masks.

    def note(key: jax.Array, index: int, x: jax.Array, call: Call) -> Result:
        def run(weights: Weights, x: jax.Array) -> jax.Array:
            result, length = unrolled._layer(index, weights, x, call, key)
            lengths.append(length)
            return result

        shapes = {name: shape_of(tensor) for name, tensor in _named_tensors(layers[index])}
        traced = jax.make_jaxpr(run)(shapes, x)
        given.extend(traced.consts)  # Held, so that nothing else gets their ids.
        constants = [
            id(c) if trees.is_traced(c) else np.asarray(c).tobytes() for c in traced.consts
        ]
        forms.append((str(traced), list(shapes), constants))
        return x, lengths[-1]

    def trace(weights: Weights, ids: jax.Array, key: jax.Array) -> None:
        inputs = {"input_ids": ids, "position_ids": ids}
        unrolled._run(weights, inputs, key, functools.partial(note, key))

    shapes = {name: shape_of(tensor) for name, tensor in _named_tensors(module)}
    jax.eval_shape(trace, shapes, jnp.zeros((2, 8), jnp.int32), jax.random.key(0))
    period = next(n for n in range(1, len(layers) + 1) if forms[n:] == forms[: len(layers) - n])
    return dataclasses.replace(unrolled, period=period, results=lengths[-1])


def _named_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _within(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def _key_for(key: jax.Array | None, index: int | jax.Array) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, index)


def _called(module: torch.nn.Module, weights: Weights, call: Call, key: jax.Array | None) -> Any:
    env = torchax.default_env()
    with env, env.override_property(prng=key):
        return torch.func.functional_call(module, env.j2t_iso(weights), call.args, call.kwargs)
