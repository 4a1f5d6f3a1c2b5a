"""Train a substitute on the defense's predictions, and attack the substitute (after Papernot et al. 2017)."""

from dataclasses import replace

import torch
from torch import Tensor

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.gradient import build_gradient_attack
from athena.attacks.scorer import Attack
from athena.core import seeds
from athena.core.image_io import to_uint8
from athena.core.threat import FeasibleSet, Threat
from athena.zoo.recipe import TrainingSettings
from athena.zoo.training import distill_network

_ROUND_COUNT = 3
_MAX_TRAINING_VALUES = 2**26


def build_substitute_attack(threat: Threat, query_count: int) -> Attack:
    """Return the attack with `query_count` labels for each image. Each round queries near the last one's attacks."""

    def attack(model: AttackedModel, feasible_set: FeasibleSet, criterion: Criterion) -> Tensor:
        clean = feasible_set.clean
        queries_per_round = max(1, min(query_count, _MAX_TRAINING_VALUES // clean.numel()) // _ROUND_COUNT)
        queries = []
        predictions = []
        adversarial = clean
        for _ in range(_ROUND_COUNT):
            for _ in range(queries_per_round):
                # Blends with other images cross decision boundaries, which noise around one image seldom does.
                others = adversarial[seeds.draw_integers(clean, len(clean), len(clean))]
                extrapolated = clean.lerp(adversarial, seeds.draw_uniform(feasible_set.radius, high=2))
                blended = extrapolated.lerp(others, seeds.draw_uniform(feasible_set.radius) ** 3).clamp(0, 1)
                queries.append(to_uint8(replace(feasible_set, clean=blended).get_random_start()))
                predictions.append(model.predict(queries[-1] / 255))
            # A rejected image has the label -1, which matches no class.
            one_hot = torch.cat(predictions)[:, None] == torch.arange(model.class_count, device=clean.device)
            network = distill_network("small-cnn", torch.cat(queries), one_hot, TrainingSettings(epochs=2))
            substitute = AttackedModel(network, clean, probe_thoroughly=False)
            if substitute.surrogates:
                adversarial = build_gradient_attack("mim", threat)(substitute, feasible_set, criterion)
        return adversarial

    return attack
