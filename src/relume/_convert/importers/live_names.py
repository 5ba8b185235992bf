"""The saved tensors of a Hugging Face model or a PEFT adapter, as `from_pretrained` would name and shape them.

The class is always one of the installed library's, and is made on the meta device. The library's rules are not
public, so wherever they fail, the names stay as they were saved.
"""

from __future__ import annotations

import copy
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from relume._convert.importers.source import LazyTensor, Weights, listed
from relume._storage import Bytes

_NAMES_CODE = re.compile("auto_map|custom_pipelines|implementation|kernel_config|trust_remote|use_pretrained_backbone")
"""Settings by which a configuration could make the library fetch something."""
_HEAD = "lm_head.weight"
_STALE = re.compile(r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|(attn|attention)\.bias|causal_mask)$")
"""Constants that models once saved."""
_ADAPTER = "default"
_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_"}
"""How an adapter's layers are named, where that is not after its type."""
_LAYER_ENTRIES = ("weight", "bias")


def convert(saved: dict[str, Any], read_config: Callable[[], dict[str, Any]], notes: list[str]) -> dict[str, Any]:
    """The state that fits the model of a folder's config.json. Adds to `notes`."""
    try:
        config = read_config()
        if "model_type" not in config and "architectures" not in config:
            return saved
        with _quiet_and_offline():
            weights, said = _convert(saved, config)
    except Exception as error:  # whatever the library is, the tensors themselves are sound
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in ("transformers", "torch")
        why = "transformers is not installed" if is_absent else re.split(r"\n|\. ", str(error).strip())[0][:200]
        notes.append(f"The names stay as they were saved, which may not be the live model's: {why.rstrip('.')}.")
        return saved
    notes += said
    return weights


@contextmanager
def _quiet_and_offline() -> Iterator[None]:
    from transformers.utils import logging  # isort: skip
    from huggingface_hub import constants

    verbosity, was_offline = logging.get_verbosity(), constants.HF_HUB_OFFLINE
    logging.set_verbosity_error()
    constants.HF_HUB_OFFLINE = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        constants.HF_HUB_OFFLINE = was_offline


def _harmless(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _harmless(each) for key, each in settings.items() if not _NAMES_CODE.search(key)}
    return [*map(_harmless, settings)] if isinstance(settings, list) else settings


def _empty_model(config: dict[str, Any]) -> tuple[Any, bool]:
    """The model, and whether it has the class that saved. If not, it is the base model of that family."""
    import torch
    import transformers

    name = str((config.get("architectures") or [""])[0])
    kind: Any = getattr(transformers, name, None) if name.isidentifier() else None
    is_named = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not is_named:
        if "auto_map" in config or config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise LookupError(f"transformers does not have {name or 'its class'}, and no other code is run")
        kind = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(_harmless(config)))
    model.tie_weights()
    return model, is_named


def _convert(saved: dict[str, Any], config: dict[str, Any]) -> tuple[Weights, list[str]]:
    model, is_named = _empty_model(config)
    live, kind = model.state_dict(keep_vars=True), type(model).__name__
    prefix = f"{model.base_model_prefix}."
    prefix = prefix if not is_named and any(key.startswith(prefix) for key in saved) else ""
    inside = {key.removeprefix(prefix): each for key, each in saved.items() if key.startswith(prefix)}
    found, others = _by_the_library(model, live, inside)
    if len(found) * 2 < len(live):
        raise LookupError(f"few of them are those of {kind}")
    ties = _tie(found, live, getattr(model, "all_tied_weights_keys", None) or {})
    extra, stale = _unused(model, inside, others)
    weights = Weights({prefix + name: each for name, each in (found | extra).items()})
    for key in saved.keys() - {prefix + key for key in inside}:  # the heads of a class that the library lacks
        name = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        weights[name] = saved[key]
    notes = []
    if changed := [key for key in inside if key not in others and found.get(key) is not inside[key]]:
        notes.append(f"Renamed or converted as from_pretrained does for {kind}: {listed(changed[:3])}, and the like.")
    if prefix and getattr(model.config, "tie_word_embeddings", False) and _HEAD not in weights:
        origin = next(name for name, each in live.items() if each is model.get_input_embeddings().weight)
        weights[_HEAD], weights.optional = weights[prefix + origin], frozenset([_HEAD])
        ties.append(f"{_HEAD} (for a model that has it)")
    if ties:
        notes.append(f"Put back the tied weights that the files leave out: {listed(ties)}.")
    if stale:
        notes.append(f"Left out, since {kind} works them out itself: {listed(stale)}.")
    if extra and is_named and "quantization_config" not in config:
        weights.optional = frozenset(extra)
        notes.append(f"{kind} has no use for these, so only a model that has them loads them: {listed(extra)}.")
    if is_named and (lacking := [name for name in live if name not in found]):
        notes.append(f"The files lack these parts of {kind}, so leave them out with skip=: {listed(lacking)}.")
    return weights, notes


def _unused(model: Any, saved: Mapping[str, Any], others: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Of the tensors that the model lacks: those to keep, by their new names, and the saved names of its constants."""
    passing = {name for name, _ in model.named_buffers()}
    stale = [key for key, name in others.items() if name in passing or _STALE.search(name)]
    return {name: saved[key] for key, name in others.items() if key not in stale}, stale


def _tie(found: dict[str, Any], live: Mapping[str, Any], origins: Mapping[str, str]) -> list[str]:
    """Files may hold apart what the class ties, such as T5's head. Then the origin that the class names counts."""
    present = {id(live[name]): each for name, each in reversed(found.items())}
    absent = [name for name, each in live.items() if name not in found and id(each) in present]
    found.update({name: found.get(origins.get(name, name), present[id(live[name])]) for name in absent})
    return absent


def _by_the_library(
    model: Any, live: dict[str, Any], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors that the model has, by their live names; and the new names of the others, by their saved ones."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, others, groups = {}, {}, dict[str, list[tuple[str, str]]]()
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, live)
        if name not in live and key in live:
            name, pattern = key, None
        if name not in live:
            others[key] = key if pattern else _with_prefix(name, model)
        elif pattern is not None:
            groups.setdefault(name, []).append((key, pattern))
        elif name in found:
            raise LookupError(f"two of them stand for {name}")
        else:
            found[name] = saved[key]
    for name, tensor in _converted(model, saved, groups, by_pattern):
        if name not in live or list(live[name].shape) != tensor.shape:
            raise LookupError(f"converting them does not give the {name} of {type(model).__name__}")
        found[name] = tensor
    return {name: found[name] for name in live if name in found}, others


def _with_prefix(name: str, model: Any) -> str:
    """The name of a tensor that the model lacks, under the base model's prefix if it belongs there."""
    first = name.partition(".")[0]
    is_inside = not hasattr(model, first) and hasattr(model.base_model, first)
    return f"{model.base_model_prefix}.{name}" if is_inside else name


def _converted(
    model: Any, saved: Mapping[str, Any], groups: Mapping[str, list[tuple[str, str]]], rules: Mapping[str, Any]
) -> Iterator[tuple[str, LazyTensor]]:
    """Tensors that are made from several others, or cut from one. Only the last two conversions are in memory."""
    import torch

    from relume._convert.importers.torch_values import lazy_of, tensor_of

    def run(first: str, load: Callable[[LazyTensor], Any]) -> dict[str, Any]:
        rule = copy.deepcopy(rules[groups[first][0][1]])
        for key, pattern in groups[first]:
            rule.add_tensor(first, key, pattern, partial(load, saved[key]))
        made = rule.convert(first, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def read(first: str, name: str, start: int, out: Bytes) -> None:
        with turn:
            tensor = with_values(first)[name]
        tensor.pieces[0][1](start, out)

    turn = threading.Lock()
    with_values = lru_cache(2)(lambda first: {name: lazy_of(each) for name, each in run(first, tensor_of).items()})
    for first in groups:  # each goes by the first live name that it gives
        try:
            made = run(first, lambda each: torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="meta"))
        except RuntimeError:  # it needs the values to tell the shapes
            made = run(first, tensor_of)
        for name, each in made.items():
            yield name, LazyTensor.whole(each.dtype, each.element_size(), each.shape, partial(read, first, name))


def of_adapter(saved: Mapping[str, Any], config: Mapping[str, Any]) -> Weights:
    """The state of a `PeftModel` with that adapter, but for its frozen base. The file omits the adapter's name."""
    kind = str(config.get("peft_type", "LORA"))
    own = (_PREFIXES.get(kind, f"{kind.lower()}_"), "trainable_tokens_")
    trained = [str(each) for each in config.get("modules_to_save") or ()]
    weights = Weights({_with_adapter_name(key, own, trained): each for key, each in saved.items()})
    weights.is_partial = True
    return weights


def _with_adapter_name(key: str, own: tuple[str, ...], trained: list[str]) -> str:
    if key == "prompt_embeddings":
        return f"prompt_encoder.{_ADAPTER}.embedding.weight"
    if key.endswith(".lora_magnitude_vector"):
        return f"{key}.{_ADAPTER}.weight"
    parts = key.split(".")
    if "original_module" in parts or "modules_to_save" in parts:  # with bias="all", biases are saved once more
        return key.replace(".modules_to_save.", f".modules_to_save.{_ADAPTER}.")
    if any(each.startswith(own) for each in parts):
        parts.insert(len(parts) - (parts[-1] in _LAYER_ENTRIES), _ADAPTER)
        return ".".join(parts)
    ends = (found.end() for each in trained if (found := re.search(rf"{re.escape(each)}\.", key)))
    at = min(ends, default=None)
    return key if at is None else f"{key[:at]}modules_to_save.{_ADAPTER}.{key[at:]}"
