"""Randomized smoothing, with its certificate in L2 (Cohen, Rosenfeld and Kolter 2019)."""

import math

import torch
from scipy import special
from torch import Tensor, nn

from athena.classifiers import as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.hardware import compute_batch_size, get_model_device
from athena.core.inputs import as_images
from athena.ensemble.guarantees import Certificate
from athena.strategies import get_strategy

DEFAULT_ALPHA = 0.001
DEFAULT_CERTIFICATE_DRAWS = 1000
_PREDICTION_DRAWS = 100
_SELECTION_DRAWS = 50
_FIRST_TEST_DRAWS = 16
_EARLY_ALPHA_FRACTION = 0.25


class Smoothed(nn.Module):
    """A `Classifier` that predicts the class which a model returns most often under Gaussian noise.

    Noisy images are clipped to [0,1]. The clipping is part of the model being smoothed, so the certificate holds.

    Args:
        model: Any module or `Classifier`, ideally trained on images with this noise.
        sigma: The standard deviation of the noise, in pixel values on the [0,1] scale.
        draws: The number of noise samples in `forward`, which attacks differentiate. `predict` and `certify` take
            their own.

    Raises:
        AthenaError: If `sigma` is not positive, or `draws` is not a positive integer.
    """

    is_randomized = True
    abstains = True
    """The label -1 is an abstention, which counts as an error. It is not the rejection of an attack."""

    def __init__(self, model: nn.Module, sigma: float, *, draws: int = 8) -> None:
        super().__init__()
        require_counts(draws=draws)
        if not 0 < sigma < math.inf:
            raise AthenaError(f"sigma must be a positive standard deviation on the [0,1] pixel scale, got {sigma}.")
        self.model = as_classifier(model)
        self.shape = self.model.shape
        self.classes = self.model.classes
        self.sigma = sigma
        self.draws = draws
        self.training = False

    def forward(self, images: object) -> Tensor:
        """Return the log-scores [N,K] of a vote over `self.draws` noisy copies of `images`, softly differentiable."""
        batch = as_images(images, shape=self.shape)
        scores = torch.stack([self.model(self._add_noise(batch)) for _ in range(self.draws)])
        return get_strategy("majority").compute_scores(scores, scores.new_full((self.draws,), 1 / self.draws))

    def predict(self, images: object, *, draws: int = _PREDICTION_DRAWS, alpha: float = DEFAULT_ALPHA) -> Tensor:
        """Return labels [N], abstaining with -1 where the two most frequent classes do not differ significantly.

        The vote is tested after 16, 32, 64, ... samples, so that a clear vote stops early. The tests share `alpha`.

        Args:
            images: The images [N,C,H,W] in [0,1].
            draws: The maximum number of noise samples for each image.
            alpha: The maximum probability of returning a label other than the most probable class.

        Raises:
            AthenaError: If not even a unanimous vote of `draws` samples is significant at `alpha`.
        """
        _require_significant_draws(draws, alpha, tail_count=2)
        batch = as_images(images, shape=self.shape)
        labels = torch.full((len(batch),), -1)
        open_indices = torch.arange(len(batch))
        counts = torch.zeros(len(batch), 1, dtype=torch.long)
        drawn_count = 0
        for sample_count, test_alpha in _plan_tests(draws, alpha):
            counts = counts + self._count_votes(batch[open_indices], sample_count - drawn_count)
            drawn_count = sample_count
            is_significant = _is_lead_significant(counts, test_alpha)
            labels[open_indices[is_significant]] = counts[is_significant].argmax(1) - 1
            open_indices = open_indices[~is_significant]
            counts = counts[~is_significant]
            if not len(open_indices):
                break
        return labels.to(batch.device)

    def predict_with_agreement(self, images: object) -> tuple[Tensor, Tensor]:
        """Return labels [N] for `images` like `predict`, and the vote fraction [N] of the most frequent class.

        It always draws 100 samples, so that its latency does not reveal how close the vote is.
        """
        batch = as_images(images, shape=self.shape)
        counts = self._count_votes(batch, _PREDICTION_DRAWS)
        labels = torch.where(_is_lead_significant(counts, DEFAULT_ALPHA), counts.argmax(1) - 1, -1)
        return labels.to(batch.device), (counts.amax(1) / _PREDICTION_DRAWS).to(batch.device)

    def certify(
        self, images: object, *, draws: int = DEFAULT_CERTIFICATE_DRAWS, alpha: float = DEFAULT_ALPHA
    ) -> Certificate:
        """Return labels, and the L2 radii within which the most probable class under the noise stays the same.

        Args:
            images: The images [N,C,H,W] in [0,1].
            draws: The number of noise samples that bound the class's probability. More allow larger radii. The class
                itself is chosen on 50 other samples.
            alpha: The maximum probability that one image's certificate is wrong.

        Returns:
            The certificate, with the label -1 and the radius 0 where no class has a significant majority.

        Raises:
            AthenaError: If not even a unanimous vote of `draws` samples is significant at `alpha`.
        """
        _require_significant_draws(draws, alpha, tail_count=1)
        batch = as_images(images, shape=self.shape)
        labels = self._count_votes(batch, _SELECTION_DRAWS).argmax(1) - 1
        hit_counts = self._count_votes(batch, draws).gather(1, labels[:, None] + 1)[:, 0]
        radii = self._compute_radii(hit_counts, draws, alpha) * (labels >= 0)
        labels = labels.masked_fill(radii == 0, -1)
        return Certificate(labels.to(batch.device), radii.to(batch.device), error_probability=alpha)

    def compute_max_radius(self, draws: int, alpha: float) -> float:
        """Return the L2 radius that `certify` gives for a unanimous vote of `draws` samples at the level `alpha`."""
        _require_significant_draws(draws, alpha, tail_count=1)
        return float(self._compute_radii(torch.tensor([draws]), draws, alpha))

    def _compute_radii(self, hit_counts: Tensor, draws: int, alpha: float) -> Tensor:
        """Return the L2 radii [N] from the Clopper-Pearson lower bounds on `hit_counts` / `draws`."""
        hits = hit_counts.double().numpy()
        lower_bounds = torch.from_numpy(special.betaincinv(hits, draws - hits + 1, alpha)).nan_to_num(0)
        return self.sigma * torch.special.ndtri(lower_bounds.clamp_min(0.5))

    def _add_noise(self, images: Tensor) -> Tensor:
        return images.add(seeds.draw_normal(images), alpha=self.sigma).clamp(0, 1)

    @torch.no_grad()
    def _count_votes(self, images: Tensor, sample_count: int) -> Tensor:
        """Return the votes [N,1+K], on the CPU, of `sample_count` noisy copies of each of `images`.

        Column 0 counts the model's own rejections, which can win the vote like a class.
        """
        images = images.to(get_model_device(self, images.device))
        counts = torch.zeros(len(images), 1 + self.model(images[:1]).shape[1], dtype=torch.long)
        batch_size = compute_batch_size("transform", images)
        for start in range(0, len(images) * sample_count, batch_size):
            image_indices = torch.arange(start, min(start + batch_size, len(images) * sample_count)) // sample_count
            labels = self.model.predict(self._add_noise(images[image_indices])).cpu()
            counts.index_put_((image_indices, labels + 1), torch.ones_like(labels), accumulate=True)
        return counts


def _is_lead_significant(counts: Tensor, alpha: float) -> Tensor:
    """Return whether the two highest of `counts` [N,K] differ by a two-sided binomial test at the level `alpha`."""
    first_counts, second_counts = counts.topk(2).values.numpy().T
    return torch.from_numpy(2 * special.bdtr(second_counts, first_counts + second_counts, 0.5) <= alpha)


def _require_significant_draws(draws: int, alpha: float, *, tail_count: int) -> None:
    """Raise `AthenaError` unless a unanimous vote of `draws` passes a binomial test with `tail_count` tails."""
    require_counts(draws=draws)
    if not 0 < alpha < 1:
        raise AthenaError(f"alpha must be an error probability in (0, 1), got {alpha}.")
    min_draws = math.floor(math.log2(tail_count / alpha)) + 1
    if draws < min_draws:
        raise AthenaError(
            f"draws={draws} is too few for any vote to be significant at alpha={alpha}. Use at least {min_draws}."
        )


def _plan_tests(draws: int, alpha: float) -> list[tuple[int, float]]:
    """Return the (sample count, significance level) of each sequential test. The levels sum to `alpha`."""
    early_counts = [
        _FIRST_TEST_DRAWS << doubling for doubling in range(((draws - 1) // _FIRST_TEST_DRAWS).bit_length())
    ]
    early_alpha = _EARLY_ALPHA_FRACTION * alpha / max(1, len(early_counts))
    early_tests = [(count, early_alpha) for count in early_counts if 2 * 0.5**count <= early_alpha]
    return [*early_tests, (draws, alpha - early_alpha * len(early_tests))]
