"""An identifier of a served model that doesn't disclose its configuration."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from athena.classifiers.matching import probe_logits
from athena.ensemble import Ensemble
from athena.transforms import Transform


def compute_model_fingerprint(classifier: Any) -> str:
    """Return 16 hexadecimal digits that change with the weights, members, strategy, classes or thresholds of a model.

    Args:
        classifier: A classifier with a shape. If it has no parameters, as when it runs an ONNX file or a function, its
            outputs on fixed images are hashed too.
    """
    digest = hashlib.sha256()
    for module in classifier.modules():
        settings: dict[str, object] = {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_") and name != "training" and _is_plain_value(value)
        }
        if isinstance(module, Transform):
            settings["spec"] = module.spec
        if isinstance(module, Ensemble):
            settings["strategy"] = module.strategy
        digest.update(repr((type(module).__name__, settings)).encode())
    state = classifier.state_dict(keep_vars=True)
    # Members may share a network, whose weights are then hashed once.
    tensors = list(dict.fromkeys(value for value in state.values() if isinstance(value, Tensor)))
    if next(classifier.parameters(), None) is None:
        tensors.append(probe_logits(classifier, classifier.shape))
    for tensor in tensors:
        digest.update(tensor.detach().cpu().to_dense().dequantize().contiguous().flatten().view(torch.uint8).numpy())
    # A wrapped public model has few secrets besides its list of members, so each guess at that must be expensive.
    return hashlib.scrypt(digest.digest(), salt=b"athena model", n=2**14, r=8, p=1, dklen=8).hex()


def _is_plain_value(value: object) -> bool:
    """Return whether the `repr` of `value` is the same in every process."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain_value, value))
    return isinstance(value, str | int | float)
