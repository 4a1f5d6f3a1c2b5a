"""Folding of batch normalization into the preceding layer, for any network."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from athena.ensemble.overrides import is_unmodified

_LAYER_CLASS_BY_NORM_CLASS: dict[type, type] = {nn.BatchNorm2d: nn.Conv2d, nn.BatchNorm1d: nn.Linear}


def fold_batch_norms(network: nn.Module) -> None:
    """Fold, in place, each batch norm of `network` that is the only consumer of a convolution or linear layer.

    A symbolic trace only finds the pairs: `network` keeps its own `forward`. The caller checks the result, since a
    trace can't see every use of a layer.
    """
    for layer, norm, has_pooling in list(_find_foldable_pairs(network)):
        scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        if has_pooling and not (scale > 0).all():  # max pooling commutes with increasing functions only
            continue
        shift = (0 if layer.bias is None else layer.bias) - norm.running_mean
        layer.weight = nn.Parameter(layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1)), requires_grad=False)
        layer.bias = nn.Parameter(shift * scale + (0 if norm.bias is None else norm.bias), requires_grad=False)
        replace_module(network, norm, nn.Identity().eval())


def replace_module(network: nn.Module, old_module: nn.Module, new_module: nn.Module) -> None:
    """Replace every reference to the submodule `old_module` of `network` with `new_module`."""
    for parent in list(network.modules()):
        for name, child in parent._modules.items():
            if child is old_module:
                parent._modules[name] = new_module


def _find_foldable_pairs(module: nn.Module) -> Iterator[tuple[Any, Any, bool]]:
    """Yield (layer, batch norm, whether max pooling lies between them) within `module`."""
    if not any(type(submodule) in _LAYER_CLASS_BY_NORM_CLASS for submodule in module.modules()):
        return
    try:
        nodes = [node for node in fx.Tracer().trace(module).nodes if node.op == "call_module"]
    except Exception:  # `forward` is user code, which can fail on a symbolic input in any way
        for child in module.children():
            yield from _find_foldable_pairs(child)
        return
    module_by_node = {node: module.get_submodule(str(node.target)) for node in nodes}
    call_counts = Counter(module_by_node.values())

    def get_only_producer(node: fx.Node | None, module_class: type) -> fx.Node | None:
        """Return the input of `node`, if that is a call of `module_class` whose output has no other consumer."""
        producer = node.all_input_nodes[0] if node and node.all_input_nodes else None
        if producer is None or producer not in module_by_node or len(producer.users) > 1:
            return None
        return producer if is_unmodified(module_by_node[producer], module_class) else None

    for node, norm in module_by_node.items():
        layer_class = _LAYER_CLASS_BY_NORM_CLASS.get(type(norm))
        if layer_class is None or norm.training or norm.running_var is None or not is_unmodified(norm, type(norm)):
            continue
        pooling_node = get_only_producer(node, nn.MaxPool2d)
        if layer_node := get_only_producer(pooling_node or node, layer_class):
            layer: Any = module_by_node[layer_node]
            is_called_once = call_counts[layer] == call_counts[norm] == 1
            if is_called_once and layer.weight.dtype == torch.float32 and len(layer.weight) == norm.num_features:
                yield layer, norm, pooling_node is not None
