"""PEFT's own LoRA layers, in a model that has no weights yet."""

import contextlib
import copy
import dataclasses
import sys
from typing import Any

import peft
import torch

from jaxaccum.base import arguments

# Any other setting would need the weights, train more than the adapters, or change their formula.
_SETTINGS = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "task_type", "base_model_name_or_path", "revision", "inference_mode"),
    "peft_version",
}


def injected(lora: Any, module: Any, name: str) -> Any:
    """Puts adapters with their first values into `module`. Returns the configuration to save."""
    if type(lora) is not peft.LoraConfig:
        raise TypeError(f"lora must be a peft.LoraConfig, got {arguments.describe(lora)}.")
    default = dataclasses.asdict(peft.LoraConfig())
    for setting, value in dataclasses.asdict(lora).items():
        is_plain = setting == "init_lora_weights" and value in (False, "gaussian")
        if value != default[setting] and setting not in _SETTINGS and not is_plain:
            raise ValueError(f"hub.load cannot train LoRA with {setting}={value!r}. Leave it out.")
    lora = dataclasses.replace(
        copy.deepcopy(lora), base_model_name_or_path=name, task_type="CAUSAL_LM"
    )
    _look_past_an_old_torchao()
    peft.inject_adapter_in_model(lora, module)
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for path, layer in layers_in(module):
            if not isinstance(layer, peft.tuners.lora.Linear) or layer in ends:
                raise ValueError(
                    f"hub.load adapts only the matrices inside the layers, and not {path}. Take it "
                    "out of target_modules."
                )
            for factor in layer.lora_A["default"], layer.lora_B["default"]:
                factor.to_empty(device="cpu").float().reset_parameters()
            layer.reset_lora_parameters("default", lora.init_lora_weights)
    return lora


def layers_in(module: torch.nn.Module) -> list[tuple[str, Any]]:
    return [
        each for each in module.named_modules() if isinstance(each[1], peft.tuners.lora.LoraLayer)
    ]


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def stored_name(name: str) -> str:
    """The name in a file, of a tensor that has this one beside PEFT's layers."""
    if is_adapter(name):
        return f"base_model.model.{name.replace('.default.', '.')}"
    return name.replace(".base_layer.", ".")


def _look_past_an_old_torchao() -> None:
    """PEFT refuses to work beside Colab's torchao. It asks once, and is then told there is none."""
    with contextlib.suppress(ImportError):
        peft.import_utils.is_torchao_available()
        return
    modules: Any = sys.modules
    imported, modules["torchao"] = modules.pop("torchao", None), None
    peft.import_utils.is_torchao_available()
    del modules["torchao"]
    modules.update({"torchao": imported} if imported else {})
