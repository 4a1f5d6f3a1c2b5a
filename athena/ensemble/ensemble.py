"""Members combined by a strategy."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, get_model_device, use_precision
from athena.core.image_io import Shape
from athena.core.inputs import as_pixels, as_tensor, to_float
from athena.core.models import ensure_finite_logits, promote_predicted_classes, use_eval_mode
from athena.core.replaying import run_with_replay
from athena.data.provenance import DataProvenance
from athena.ensemble import engine
from athena.ensemble.detectors import Detector
from athena.ensemble.early_stopping import VotePlan
from athena.ensemble.guarantees import Certificate, certify_votes, forbid_random_draws, require_disjoint_partitions
from athena.ensemble.member import Member
from athena.ensemble.overrides import is_in_override, is_overridden, track_override
from athena.ensemble.weights import normalize_weights, require_same_vote
from athena.strategies import Strategy, get_strategy

_MAX_GRAPH_VALUES = 2**22
_DECISION_METHODS = ("predict", "forward", "member_logits")


@dataclass(frozen=True)
class Prediction:
    """The result of `Ensemble.predict_with_details`.

    Attributes:
        labels: Labels [N], with -1 for a rejection.
        scores: Log-scores [N,K], whose argmax is the winning class.
        agreement: The weighted fraction [N] of members that predict the winning class.
    """

    labels: Tensor
    scores: Tensor
    agreement: Tensor


class Ensemble(nn.Module):
    """A defense that combines its members by a strategy, always in evaluation mode and in float32.

    A subclass may override `predict` or `forward`. The other prediction methods then follow the override.

    Args:
        members: One or more members.
        strategy: A built-in strategy's name, or a `Strategy`.
        weights: One non-negative weight for each member, in any scale. The default is equal weights.
        shape: The input's (channels, height, width), or None to accept any.
        classes: The class names, by which labeled data is matched.
        undefended: The model that a zero-knowledge attacker attacks.
        baselines: Simpler defenses by name, which reports show beside this one.
        detectors: Calibrated detectors, from `athena.add_detector`.
        provenance: The record of the images that the defense was built on.
        is_private: Whether the members were trained with differential privacy.

    Raises:
        AthenaError: If `members`, `strategy` or `weights` is invalid.
    """

    weights: Tensor

    def __init__(
        self,
        members: Iterable[Member],
        strategy: str | Strategy = "majority",
        *,
        weights: Sequence[float] | Tensor | None = None,
        shape: Shape | None = None,
        classes: Sequence[str] | None = None,
        undefended: nn.Module | None = None,
        baselines: Mapping[str, nn.Module] | None = None,
        detectors: Iterable[Detector] = (),
        provenance: DataProvenance | None = None,
        is_private: bool = False,
    ) -> None:
        super().__init__()
        members = list(members)
        if not members or not all(isinstance(member, Member) for member in members):
            raise AthenaError("members must be a list of one or more athena.Member(transform, network).")
        self.members = cast(Sequence[Member], nn.ModuleList(members))
        self._strategy = get_strategy(strategy)
        self.shape = shape
        self.provenance = provenance
        self.is_private = is_private
        self.classes = None if classes is None else [str(name) for name in classes]
        self._undefended = (undefended,)  # in a tuple, so that it is not registered as a submodule
        self.baselines = dict(baselines or {})
        self.detectors = cast(Sequence[Detector], nn.ModuleList(detectors))
        device = get_model_device(self, torch.device("cpu"))
        self.register_buffer("weights", normalize_weights(weights, len(members)).to(device))
        self.training = False

    def __init_subclass__(cls) -> None:
        for name in vars(cls).keys() & _DECISION_METHODS:
            setattr(cls, name, track_override(vars(cls)[name]))

    @property
    def strategy(self) -> str:
        """The name of the strategy."""
        return self._strategy.name

    @strategy.setter
    def strategy(self, strategy: str | Strategy) -> None:
        self._strategy = get_strategy(strategy)

    def get_strategy(self) -> Strategy:
        """Return the strategy object, which may be user-defined."""
        return self._strategy

    @property
    def undefended(self) -> nn.Module | None:
        """The model that a zero-knowledge attacker attacks, if there is one."""
        return self._undefended[0]

    @property
    def is_randomized(self) -> bool:
        """Whether the strategy or a transformation draws random numbers."""
        is_only_member_selected = self._strategy.select_members is not None and len(self.members) == 1
        is_rule_randomized = self._strategy.is_randomized and not is_only_member_selected
        return is_rule_randomized or any(member.transform.is_randomized for member in self.members)

    @property
    def has_custom_decision(self) -> bool:
        """Whether an override makes the labels more than the strategy's and detectors' on `compute_member_logits`."""
        return is_overridden(self, Ensemble, *_DECISION_METHODS)

    def forward(self, images: object) -> Tensor:
        """Return finite log-scores [N,K] for `images`: the strategy's label as argmax, with a softened gradient."""
        logits = self.member_logits(images)
        return self._strategy.compute_scores(logits, self.weights.to(logits.device))

    @torch.no_grad()
    def predict(self, images: object) -> Tensor:
        """Return labels [N] for `images`, with -1 for a rejection. A randomized defense resamples at each call."""
        if is_overridden(self, Ensemble, "forward", "member_logits") and not is_in_override(self):
            return self._map_batches(self._decide_by_forward, images)
        return self._map_batches(self._decide, images)

    @torch.no_grad()
    def predict_with_details(self, images: object) -> Prediction:
        """Return the labels, scores and agreement for `images`, from one pass of every member and one noise sample."""
        columns = self._map_batches(self._compute_details, images)
        return Prediction(labels=columns[:, 0].long(), scores=columns[:, 2:], agreement=columns[:, 1])

    def predict_with_agreement(self, images: object) -> tuple[Tensor, Tensor]:
        """Return labels [N] for `images`, and the weighted fraction [N] of members that predict the winning class."""
        prediction = self.predict_with_details(images)
        return prediction.labels, prediction.agreement

    def predict_with_scores(self, images: object) -> tuple[Tensor, Tensor]:
        """Return labels [N] and log-scores [N,K] for `images`, from one pass and one noise sample."""
        prediction = self.predict_with_details(images)
        return prediction.labels, prediction.scores

    @torch.no_grad()
    def certify_poisoning(self, images: object) -> Certificate:
        """Certify the labels of `images` against changes to the training set of a zoo trained with `partitions=`.

        Returns:
            Labels [N], and as `radius` [N] how many training samples can be inserted or removed without changing each
            label. A relabeled sample counts as two.

        Raises:
            AthenaError: If members shared data, or the decision is not a deterministic, equally weighted vote.
        """
        require_disjoint_partitions(self.members, self.strategy, self.weights, len(self.detectors))
        if self.has_custom_decision:
            raise AthenaError(f"The certificate holds for a plain vote, but {type(self).__name__} overrides it.")

        def certify_batch(batch: Tensor) -> Tensor:
            with forbid_random_draws():
                logits = ensure_finite_logits(self.compute_member_logits(batch))
            certificate = certify_votes(logits.argmax(2), logits.shape[2])
            return torch.stack([certificate.labels, certificate.radius])

        return Certificate(*self._map_batches(certify_batch, images, batch_axis=1))

    def member_logits(self, images: object) -> Tensor:
        """Return every member's finite logits [M,N,K], on the device of `images`."""
        pixels = as_pixels(images, shape=self.shape)
        compute_logits = partial(self._map_batches, self.compute_member_logits, batch_axis=1)
        batch_size = max(1, _MAX_GRAPH_VALUES // (len(self.members) * pixels.shape[1:].numel()))
        if len(pixels) <= batch_size or not torch.is_grad_enabled() or pixels.requires_grad:
            return ensure_finite_logits(compute_logits(pixels))
        # Autograd would hold every activation for the parameters' gradient, which is seldom requested.
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        logits = [run_with_replay(partial(compute_logits, batch), parameters) for batch in pixels.split(batch_size)]
        return ensure_finite_logits(torch.cat(logits, 1))

    def compute_member_logits(self, images: Tensor) -> Tensor:
        """Return differentiable logits [M,N,K] for validated `images`, in the caller's mode and precision.

        It checks nothing and adds no host synchronization, so attacks call it at every step.
        """
        return self._run_members(range(len(self.members)), images)

    @torch.no_grad()
    def apply_detectors(self, labels: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        """Return `labels` [...,N] with -1 where a detector rejects the validated `images` or their member `logits`."""
        for detector in self.detectors if len(images) else ():
            with use_eval_mode(detector), use_precision(images.device, use_bfloat16=False):
                labels = labels.where(detector.compute_scores(images, logits, self.weights) <= detector.threshold, -1)
        return labels

    def get_class_name(self, label: int) -> str:
        """Return the name of `label`: "rejected" for -1, and the number itself if the classes have no names."""
        if label < 0:
            return "rejected"
        return self.classes[label] if self.classes else str(label)

    def variant(
        self,
        *,
        strategy: str | Strategy | None = None,
        members: Sequence[int] | None = None,
        weights: Sequence[float] | Tensor | None = None,
        detectors: Iterable[Detector] | None = None,
        provenance: DataProvenance | None = None,
    ) -> "Ensemble":
        """Return an ensemble of the same networks, with the given arguments replaced.

        Args:
            strategy: A name or a `Strategy`.
            members: The indices of the members to keep.
            weights: One weight for each kept member.
            detectors: The detectors, or `()` for none. By default they are kept.
            provenance: The record of the images that the variant was built on.

        Raises:
            AthenaError: If `members` or `weights` invalidates a detector's calibration, and `detectors` is not given.
        """
        indices = list(range(len(self.members)) if members is None else members)
        variant = Ensemble(
            [self.members[index] for index in indices],
            strategy or self._strategy,
            weights=self.weights[indices] if weights is None else weights,
            shape=self.shape,
            classes=self.classes,
            undefended=self.undefended,
            baselines=self.baselines,
            detectors=self.detectors if detectors is None else detectors,
            provenance=provenance or self.provenance,
            is_private=self.is_private,
        )
        if detectors is None and any(detector.depends_on_members for detector in self.detectors):
            require_same_vote(self.weights, indices, variant.weights)
        if not is_overridden(self, Ensemble, *_DECISION_METHODS, "compute_member_logits"):
            return variant
        subclass_variant = copy.copy(self)  # a subclass's constructor is unknown, and its override must be kept
        registries = {name: vars(self)[name] | vars(variant)[name] for name in ("_modules", "_parameters", "_buffers")}
        vars(subclass_variant).update(vars(variant) | registries)
        return subclass_variant

    def get_surrogates(self) -> dict[str, nn.Module]:
        """Return, for each name of a surrogate that a member's network offers, the ensemble with those substituted."""
        networks = dict.fromkeys(member.network for member in self.members)
        surrogates_by_network: dict[nn.Module, dict[str, nn.Module]] = {
            network: getattr(network, "get_surrogates", dict)() for network in networks
        }
        ensembles: dict[str, nn.Module] = {}
        for name in dict.fromkeys(name for surrogates in surrogates_by_network.values() for name in surrogates):
            replacements = {network: surrogates_by_network[network].get(name, network) for network in networks}
            members = [Member(old.transform, replacements[old.network], name=old.name) for old in self.members]
            ensembles[name] = Ensemble(members, self._strategy, weights=self.weights, shape=self.shape)
        return ensembles

    def extra_repr(self) -> str:
        return f"strategy={self.strategy!r}"

    def _run_members(self, indices: Sequence[int], images: Tensor) -> Tensor:
        """Return the logits [len(indices),N,K] of the members at `indices` for validated `images`."""
        members = list(self.members)
        return engine.run_members([members[index] for index in indices], images)

    def _decide(self, images: Tensor) -> Tensor:
        """Return the labels [N] of the strategy and the detectors for validated `images`."""
        if self.detectors or is_overridden(self, Ensemble, "compute_member_logits"):
            logits = ensure_finite_logits(self.compute_member_logits(images))
            return self.apply_detectors(self._strategy.decide(logits, self.weights), images, logits)
        return self._decide_with_early_stopping(images)

    def _decide_with_early_stopping(self, images: Tensor) -> Tensor:
        """Return the labels [N] of the strategy for validated `images`."""
        members = list(self.members)
        weights = self.weights.tolist()
        class_counts: dict[Member, int] = {}

        def run_members(indices: Sequence[int], batch: Tensor) -> Tensor:
            logits = ensure_finite_logits(self._run_members(indices, batch))
            class_counts[members[indices[0]]] = logits.shape[2]
            engine.require_same_class_count(list(class_counts), list(class_counts.values()))
            return logits

        # Among equal weights, transformations with an exact gradient run first, because they are the cheap ones.
        order = sorted(
            range(len(members)), key=lambda index: (-weights[index], members[index].transform.gradient != "exact")
        )
        return VotePlan(self._strategy, self.weights, order).decide(run_members, images)

    def _compute_details(self, images: Tensor) -> Tensor:
        """Return the columns [N,2+K] (label, agreement, scores) for validated `images`."""
        logits = ensure_finite_logits(self.compute_member_logits(images))
        if self.has_custom_decision and not is_in_override(self):
            labels = as_tensor(self.predict(images), "labels").to(images.device)
            scores = self(images)
            scores = promote_predicted_classes(scores, labels.where(labels >= 0, scores.argmax(1))).log_softmax(1)
        else:
            scores = self._strategy.compute_scores(logits, self.weights)
            labels = self.apply_detectors(scores.argmax(1), images, logits)
        agreement = self.weights @ (logits.argmax(2) == scores.argmax(1)).float()
        return torch.column_stack([labels, agreement, scores])

    def _decide_by_forward(self, images: Tensor) -> Tensor:
        """Return the argmax [N] of an overridden `forward` for validated `images`, after the detectors."""
        labels = ensure_finite_logits(self(images)).argmax(1)
        return self.apply_detectors(labels, images, self.compute_member_logits(images)) if self.detectors else labels

    def _map_batches(self, function: Callable[[Tensor], Tensor], images: object, *, batch_axis: int = 0) -> Tensor:
        """Validate `images`, apply `function` to float32 batches on the model's device, and concatenate the results."""
        pixels = as_pixels(images, shape=self.shape)
        if not len(pixels):  # one black image gives the result's shape, since not every network accepts an empty batch
            black_image = pixels.new_zeros(1, *pixels.shape[1:])
            return self._map_batches(function, black_image, batch_axis=batch_axis).narrow(batch_axis, 0, 0)
        device = self.weights.device
        batches = pixels.split(max(8, min(2048, compute_batch_size("transform", pixels[:1].to(device)))))
        with use_eval_mode(self), use_precision(device, use_bfloat16=False):
            return torch.cat([function(to_float(batch.to(device))).to(pixels.device) for batch in batches], batch_axis)


def require_ensemble(defense: object) -> None:
    """Raise `AthenaError` unless `defense` is an `Ensemble`."""
    if not isinstance(defense, Ensemble):
        raise AthenaError(f"defense must be an ensemble, such as zoo.ensemble(), got {type(defense).__name__}.")
