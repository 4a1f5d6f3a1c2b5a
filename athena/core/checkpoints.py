"""Weight files: other people's checkpoints, and bytes that are stored among weights."""

import argparse
import pathlib
import pickle
import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from athena.core.errors import AthenaError, format_list

_WRAPPER_PREFIX = re.compile(r"^(module\.|_module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_WEIGHT_KEYS = "state_dict", "model_state_dict", "model", "net", "state_dict_ema", "model_ema"
_TRAINING_STATE = re.compile(r"loss|criterion|metric|accuracy|n_averaged")
_NORMALIZATION = re.compile(r"(?<!running_)(mean|std)$|\b(mu|sigma)$")
_OUTPUT_LAYER_TYPES = nn.Linear, nn.Conv2d


def convert_bytes_to_tensor(content: bytes) -> Tensor:
    """Return `content` as a uint8 tensor, which can be saved in a weights file."""
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def load_checkpoint(model: nn.Module, path: Path, *, ignore_normalization: bool = False) -> bool:
    """Load the weights in a safetensors or torch file into `model`. No code in the file is run.

    The weights may be nested among a training script's other state, have a wrapper's key prefix, or be for another
    number of classes.

    Args:
        model: The module to fill. Its output layers are resized to those of the checkpoint.
        path: The file.
        ignore_normalization: Whether to drop a mean and a standard deviation that a wrapper stored beside the weights.

    Returns:
        Whether the number of classes changed.

    Raises:
        AthenaError: If the file can't be read, or its weights don't fit `model`.
    """
    weights = _match_keys(model, _find_weights(_read_file(path), path), path, ignore_normalization)
    is_resized = resize_output_layers(model, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise AthenaError(f"{path} does not fit the model: {' '.join(str(error).split())[:500]}") from error
    return is_resized


def _read_file(path: Path) -> object:
    # Training scripts store their arguments and metrics too. These types hold only data.
    data_types: list[Any] = [argparse.Namespace, pathlib.PosixPath, np.dtype, np.float64(0).__reduce__()[0]]
    data_types += [(data_types[-1], "numpy.core.multiarray.scalar"), *(type(np.dtype(code)) for code in "efdil?")]
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(data_types):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise AthenaError(f"Can't read {path}: {error}.") from error
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise AthenaError(f"{path} is damaged or holds more than weights. Save model.state_dict() there.") from error


def _find_weights(content: object, path: Path) -> Mapping[Any, Any]:
    """Return the state dict in the `content` of the file at `path`."""
    if not isinstance(content, Mapping):
        raise AthenaError(f"{path} holds a {type(content).__name__}. Save model.state_dict() there.")
    nested = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    for key in _WEIGHT_KEYS:
        if key in nested:
            return nested[key]
    state_dicts = [item for item in nested.values() if item and all(map(torch.is_tensor, item.values()))]
    return state_dicts[0] if len(state_dicts) == 1 else content


def _match_keys(model: nn.Module, state: Mapping[Any, Any], path: Path, ignore_normalization: bool) -> dict[str, Any]:
    """Return `state` under the keys of `model`, where either has a wrapper's prefix."""
    own_keys = {_WRAPPER_PREFIX.sub("", key): key for key in model.state_dict()}
    state = {_WRAPPER_PREFIX.sub("", str(key)): value for key, value in state.items()}
    prefixes = _find_prefixes(state, own_keys)
    if not prefixes:
        name_columns = zip(*(key.split(".")[:-1] for key in own_keys), strict=False)
        own_prefix = "".join(f"{names[0]}." for names in takewhile(lambda names: len(set(names)) == 1, name_columns))
        own_keys = {key.removeprefix(own_prefix): original_key for key, original_key in own_keys.items()}
        prefixes = _find_prefixes(state, own_keys)
    if prefixes:
        prefix = _choose_prefix(state, prefixes, own_keys, path)
        weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        other_keys = [key for key in state if not key.startswith(tuple(prefixes)) and not _TRAINING_STATE.search(key)]
        unused_keys = [key for key in other_keys if not (ignore_normalization and _NORMALIZATION.search(key))]
        if unused_keys:
            raise AthenaError(
                f"{path} does not fit the model, which lacks {format_list(unused_keys)}. "
                "If those are a normalization, give their values as mean and std."
            )
        state = {key: value for key, value in weights.items() if key != "n_averaged"}
    return {own_keys.get(key, key): value for key, value in state.items()}


def _find_prefixes(keys: Mapping[str, Any], suffixes: Mapping[str, Any]) -> list[str]:
    """Return each prefix of whole names that turns all `suffixes` into `keys`. Old checkpoints lack batch counters."""
    required = [suffix for suffix in suffixes if not suffix.endswith("num_batches_tracked")]
    candidates = [key.removesuffix(required[0]) for key in keys if required and f".{key}".endswith(f".{required[0]}")]
    return [prefix for prefix in candidates if all(prefix + suffix in keys for suffix in required)]


def _choose_prefix(state: Mapping[str, Any], prefixes: list[str], own_keys: Mapping[str, str], path: Path) -> str:
    """Return the prefix of the trained weights, where `state` holds several copies of the model."""
    first_prefix, *other_prefixes = [prefix for prefix in prefixes if "ema" not in prefix.lower()] or prefixes
    keys = [key for key in own_keys if first_prefix + key in state]
    if not all(state[first_prefix + key].equal(state[prefix + key]) for prefix in other_prefixes for key in keys):
        raise AthenaError(f"{path} holds several models, under {format_list(prefixes)}. Save one state_dict() there.")
    return first_prefix


def resize_output_layers(model: nn.Module, weights: Mapping[str, Any]) -> bool:
    """Give the output layers of `model` the number of classes that `weights` has, and return whether it differed."""
    layers = {
        layer: weights[key].shape
        for name, layer in model.named_modules()
        if isinstance(layer, _OUTPUT_LAYER_TYPES)
        and not nn.parameter.is_lazy(layer.weight)
        and torch.is_tensor(weights.get(key := f"{name}.weight".lstrip(".")))
    }
    mismatched = {layer: shape for layer, shape in layers.items() if shape != layer.weight.shape}
    if not mismatched or any(shape[1:] != layer.weight.shape[1:] for layer, shape in mismatched.items()):
        return False
    for layer, shape in mismatched.items():
        layer.weight = nn.Parameter(layer.weight.new_zeros(shape))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.new_zeros(shape[0]))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", shape[0])
    return True
