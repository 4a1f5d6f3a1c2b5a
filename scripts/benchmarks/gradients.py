"""Compare a gradient attack on each member of a Fashion-MNIST zoo with Square, and with identity BPDA."""

import json
from pathlib import Path

import click
from pyautoattack.square import SquareAttack

import athena
from athena.transforms.ops.gradients import attach_identity_gradient

ACCURACY_TOLERANCE = 0.12


class IdentityBPDA(athena.transforms.Transform):
    """The output of `transform` with the identity gradient, which other libraries use by default."""

    gradient = "identity"
    spec = None

    def __init__(self, transform):
        super().__init__(transform.name)
        self.transform = transform

    @property
    def is_randomized(self):
        return self.transform.is_randomized

    def _transform_batch(self, images):
        return attach_identity_gradient(images, exact=self.transform.run(images.detach()))


def measure_square_accuracy(model, data, eps):
    attack = SquareAttack(model, norm="Linf", n_queries=500, eps=eps, p_init=0.8, resc_schedule=True, seed=0)
    adversarial_images = attack.perturb(data.images, data.labels)
    threat = athena.Threat("linf", eps)
    return athena.attacks.judge(model, data.images, data.labels, adversarial_images, threat).accuracy


def find_median_eps(model, data, eps=0.05):
    """Return (eps, robust accuracy) for an L-inf budget at which the accuracy under Square is about 50%."""
    lower_eps = 0
    upper_eps = None
    trials = []
    for _ in range(7):
        accuracy = measure_square_accuracy(model, data, eps)
        if abs(accuracy - 0.5) <= ACCURACY_TOLERANCE:
            return eps, accuracy
        trials.append((eps, accuracy))
        if accuracy > 0.5:
            lower_eps = eps
        else:
            upper_eps = eps
        if upper_eps is None:
            eps = min(1, eps * 1.7)
        elif lower_eps:
            eps = (lower_eps * upper_eps) ** 0.5
        else:
            eps /= 2
    # Accuracy can be discontinuous in eps, as for the entropy filter at half an 8-bit level.
    return min((eps, accuracy) for eps, accuracy in trials if accuracy < 0.5)


@click.command(help=__doc__)
@click.argument("zoo_directory", type=Path)
@click.option("--only", "name_filters", multiple=True, help="Attack only the members whose names contain this.")
def main(zoo_directory, name_filters):
    data = athena.load_data("fashion-mnist", "test")[:64]
    zoo = athena.load_zoo(zoo_directory)
    cache_path = zoo_directory.with_name(f"{zoo_directory.name}-square.json")
    square_results = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    print("| Member | Gradient | eps | Square | EOT | EOT with identity BPDA |\n|---|---|---|---|---|---|")
    for record, member in zip(zoo.manifest.members, zoo.members, strict=True):
        if name_filters and not any(name_filter in member.name for name_filter in name_filters):
            continue
        models = [athena.Ensemble([member], "mean_logit")]
        if record.sha256 not in square_results:
            square_results[record.sha256] = find_median_eps(models[0], data)
            cache_path.write_text(json.dumps(square_results))
        eps, square_accuracy = square_results[record.sha256]
        if member.transform.gradient == "smooth":
            models.append(athena.Ensemble([athena.Member(IdentityBPDA(member.transform), member.network)]))
        threat = athena.Threat("linf", eps)
        accuracies = [athena.attacks.eot(model, data.images, data.labels, threat).accuracy for model in models]
        cells = [f"{accuracy:.1%}" for accuracy in (square_accuracy, *accuracies)] + [""] * (2 - len(accuracies))
        print("", member.name, member.transform.gradient, f"{eps:.3f}", *cells, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
