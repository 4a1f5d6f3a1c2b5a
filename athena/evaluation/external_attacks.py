"""Other libraries' attacks, the user's own, and images made elsewhere, as parts of an evaluation."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.scorer import Attack
from athena.core.errors import AthenaError
from athena.core.inputs import as_pixels, as_tensor, to_float
from athena.core.models import use_eval_mode
from athena.core.threat import FeasibleSet, Threat
from athena.data import Data

ExternalAttacks = Mapping[str, Any] | Iterable[Any]


class ParsedAttacks(NamedTuple):
    """Supplied `images` [N,C,H,W] and `attack_objects`, by names that are distinct across both."""

    images: dict[str, Tensor]
    attack_objects: dict[str, Any]


def parse_attacks(attacks: ExternalAttacks, data: Data) -> ParsedAttacks:
    """Separate the `attacks` argument of `evaluate` into images and attack objects.

    Raises:
        AthenaError: If an entry is neither an attack nor one image for each of `data`.
    """
    parsed = ParsedAttacks({}, {})
    named_attacks = attacks.items() if isinstance(attacks, Mapping) else ((_get_name(item), item) for item in attacks)
    for position, (name, attack) in enumerate(named_attacks, 1):
        if name in parsed.attack_objects or name in parsed.images:
            name = f"{name} ({position})"
        if isinstance(attack, Tensor | np.ndarray):
            parsed.images[name] = as_pixels(attack, shape=data.shape).detach().cpu()
            if len(parsed.images[name]) != len(data):
                raise AthenaError(
                    f"The attack {name} has {len(parsed.images[name])} images, but the data has {len(data)}."
                )
        elif callable(attack) or hasattr(attack, "generate") or hasattr(attack, "run_standard_evaluation"):
            parsed.attack_objects[name] = attack
        else:
            raise AthenaError(
                f"The attack {name} must be from ART, Foolbox or AutoAttack, a function of (model, images, labels, "
                f"threat), or an array of images, got {type(attack).__name__}."
            )
    return parsed


def adapt_attack(attack: Any, model: nn.Module, threat: Threat) -> Attack:
    """Return an ART, Foolbox or AutoAttack object, or a function of (model, images, labels, threat), as an `Attack`."""

    def run(attacked_model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        with _freeze_parameters(model), use_eval_mode(model):
            output = _call_attack(attack, model, feasible_set.clean.clone(), criterion, threat)
        return to_float(as_tensor(getattr(output, "adversarial", output), "adversarial images"))

    return run


def _get_name(attack: Any) -> str:
    return getattr(attack, "__name__", type(attack).__name__)


@contextmanager
def _freeze_parameters(model: nn.Module) -> Iterator[None]:
    """Other libraries call backward(), which would leave gradients on the user's parameters."""
    gradients = {parameter: parameter.grad for parameter in model.parameters() if parameter.requires_grad}
    try:
        for parameter in gradients:
            parameter.requires_grad_(False).grad = None
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.requires_grad_(True).grad = gradient


def _call_attack(attack: Any, model: nn.Module, images: Tensor, criterion: Criterion, threat: Threat) -> Any:
    labels = criterion.labels.clone()
    if hasattr(attack, "generate"):
        is_targeted = criterion.targets is not None and getattr(attack, "targeted", False)
        classes = criterion.targets if criterion.targets is not None and is_targeted else labels
        one_hot = torch.nn.functional.one_hot(classes, attack.estimator.nb_classes).float()
        return attack.generate(x=images.cpu().numpy(), y=one_hot.cpu().numpy())
    if hasattr(attack, "run_standard_evaluation"):
        output = attack.run_standard_evaluation(images, labels)
        return output[0] if isinstance(output, tuple) else output
    if any(base.__module__.startswith("foolbox.") for base in type(attack).__mro__):
        import foolbox

        goal = labels if criterion.targets is None else foolbox.TargetedMisclassification(criterion.targets)
        return attack(foolbox.PyTorchModel(model, (0, 1), device=images.device), images, goal, epsilons=threat.eps)[1]
    return attack(model, images, labels, threat)
