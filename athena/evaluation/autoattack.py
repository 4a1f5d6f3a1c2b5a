"""AutoAttack (Croce and Hein 2020) as an external attack, in the version that suits a model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.classifiers import as_classifier
from athena.core.errors import import_optional_dependency
from athena.core.hardware import compute_batch_size
from athena.core.threat import Threat

_NORM_NAMES = {"linf": "Linf", "l2": "L2", "l1": "L1"}
_MIN_DLR_CLASS_COUNT = 4

AttackFunction = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]


def require_autoattack() -> None:
    """Raise `AthenaError`, with the command that installs it, if AutoAttack is missing."""
    import_optional_dependency("pyautoattack", "autoattack")


def build_autoattack(model: AttackedModel, threat: Threat) -> dict[str, AttackFunction]:
    """Return AutoAttack for `model` under the label of its version, for the `attacks` argument of `evaluate`.

    The result is empty if AutoAttack can't run: `threat` is not in one of its norms, or `model` has no gradient.
    """
    if threat.norm not in _NORM_NAMES or not _is_differentiable(model):
        return {}
    variants = ["rand"] * model.is_randomized + ["without DLR"] * (model.class_count < _MIN_DLR_CLASS_COUNT)
    label = f"AutoAttack ({', '.join(variants)})" if variants else "AutoAttack"
    return {label: partial(_run_autoattack, is_randomized=model.is_randomized, class_count=model.class_count)}


def _is_differentiable(model: AttackedModel) -> bool:
    with torch.enable_grad():
        return model.classifier(model.sample.clone().requires_grad_()).requires_grad and bool(model.surrogates)


def _run_autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, threat: Threat, *, is_randomized: bool, class_count: int
) -> Tensor:
    attack = import_optional_dependency("pyautoattack", "autoattack").AutoAttack(
        as_classifier(model),
        norm=_NORM_NAMES[threat.norm],
        eps=threat.eps,
        version="rand" if is_randomized else "standard",
        seed=int(torch.randint(2**31, ())),
        device=images.device,
    )
    # It assumes at least 10 classes, and otherwise indexes beyond the logits.
    for targeted_attack in (attack.apgd_targeted, attack.fab):
        targeted_attack.n_target_classes = min(targeted_attack.n_target_classes, class_count - 1)
    if class_count < _MIN_DLR_CLASS_COUNT:
        attack.attacks_to_run = [name for name in attack.attacks_to_run if name not in ("apgd-t", "apgd-dlr")]
    adversarial, _ = attack.run_standard_evaluation(images, labels, batch_size=compute_batch_size("attack", images))
    return adversarial
