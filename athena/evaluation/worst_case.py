"""The best attack so far on each image, which is the only state that an evaluation changes."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.scorer import Attack, clip_perturbation
from athena.core import seeds
from athena.core.inputs import to_float
from athena.evaluation.context import EvaluationContext, ImageBatch
from athena.evaluation.results import AttackRecord
from athena.evaluation.state_store import encode_text

MAX_TARGET_CLASSES = 19
_SAVE_INTERVAL_SECONDS = 30
_SAVED_TENSORS = ("success_probability", "value", "target_classes", "has_zero_gradient", "fools_surrogate")


class Proposal(NamedTuple):
    """What an attack proposes for a batch of n images.

    Attributes:
        images: The candidates [n,C,H,W].
        value: Their adaptive loss values [n], which decide between equally successful candidates.
        fools_surrogate: Whether the surrogate misclassifies them [n].
        has_zero_gradient: Whether the gradient was zero at most steps [n].
        target_classes: The most promising wrong classes [n,R], the best first.
    """

    images: Tensor
    value: Tensor | None = None
    fools_surrogate: Tensor | None = None
    has_zero_gradient: Tensor | None = None
    target_classes: Tensor | None = None


@dataclass
class _Run:
    """The progress of one attack: the `pending` image indices, the decrease of accuracy so far, and its record."""

    pending: list[int]
    gain: float
    record: AttackRecord


@dataclass
class WorstCase:
    """The best attack so far on each of N images, under one threat model. All tensors are on the CPU.

    Attributes:
        threat_model: The name of the attacker's knowledge.
        images: The best images [N,C,H,W].
        success_probability: How often each succeeds [N], on the attacker's own draws.
        value: Their loss values [N].
        target_classes: Each image's most promising wrong classes [N,R], the best first, or -1 if not yet ranked.
        has_zero_gradient: Whether every gradient attack so far mostly had a zero gradient [N].
        fools_surrogate: Whether a surrogate has misclassified any candidate [N].
    """

    threat_model: str
    images: Tensor
    success_probability: Tensor
    value: Tensor
    target_classes: Tensor
    has_zero_gradient: Tensor
    fools_surrogate: Tensor
    _runs: dict[str, _Run] = field(default_factory=dict)
    _save_time: float = field(default_factory=time.monotonic)

    @classmethod
    def start(cls, context: EvaluationContext, threat_model: str) -> Self:
        """Return the state before any attack, or the one that an interrupted evaluation has stored."""
        image_count = len(context.data)
        worst_case = cls(
            threat_model,
            images=to_float(context.data.pixels).clone(),
            success_probability=1 - context.scorer.is_clean_correct.float().mean(0),
            value=torch.full((image_count,), -torch.inf),
            target_classes=torch.full((image_count, MAX_TARGET_CLASSES), -1),
            has_zero_gradient=torch.ones(image_count, dtype=torch.bool),
            fools_surrogate=torch.zeros(image_count, dtype=torch.bool),
        )
        if saved := context.state_store.read(threat_model):
            worst_case.images[saved.pop("indices")] = saved.pop("images")
            for name, run in json.loads(saved.pop("runs").numpy().tobytes()).items():
                worst_case._runs[name] = _Run(run["pending"], run["gain"], AttackRecord(**run["record"]))
            vars(worst_case).update(saved)
        return worst_case

    @property
    def accuracy(self) -> float:
        """The accuracy under the best attacks so far."""
        return 1 - float(self.success_probability.double().mean())

    @property
    def records(self) -> list[AttackRecord]:
        """The attacks that have run, in order."""
        return [run.record for run in self._runs.values() if run.record.images]

    def sum_gains(self, name_prefix: str) -> float:
        """Return the decrease of accuracy in all attacks whose names begin with `name_prefix`."""
        return sum(run.gain for name, run in self._runs.items() if name.startswith(name_prefix))

    def find_robust_indices(self, context: EvaluationContext) -> Tensor:
        """Return the indices of the images on which an attack can still succeed more often."""
        is_robust = self.success_probability < 1
        if context.targets is not None:
            is_robust &= context.targets != context.data.labels
        return is_robust.nonzero().flatten()

    def run(
        self,
        context: EvaluationContext,
        name: str,
        propose: Callable[[ImageBatch], Proposal],
        indices: Tensor | None = None,
        *,
        copy_count: int = 1,
        progress_weight: float = 0,
        proxy: AttackedModel | None = None,
        is_repeatable: bool = False,
    ) -> float:
        """Run an attack, and keep each candidate that is better than the best so far.

        Args:
            context: The evaluation.
            name: The attack's name. An attack of that name that has already finished is not run again.
            propose: The attack on one batch.
            indices: The images to attack. The default is all that are still robust.
            copy_count: How many copies of each image `propose` makes, which bounds the batch size.
            progress_weight: The work to report to `context.update_progress`.
            proxy: The model that `propose` differentiates, if that is not the evaluated one.
            is_repeatable: Whether to run even if an attack of that name has finished, as its images may differ.

        Returns:
            The decrease of accuracy.
        """
        if is_repeatable or name not in self._runs:
            indices = self.find_robust_indices(context) if indices is None else indices
            record = AttackRecord(name, self.threat_model, len(indices), self.accuracy, 0, 0, 0.0, 0)
            self._runs[name] = _Run(indices.tolist(), self._runs[name].gain if name in self._runs else 0.0, record)
        run = self._runs[name]
        pending = torch.tensor(run.pending, dtype=torch.long)
        for batch in context.iterate_batches(pending, copy_count):
            try:
                self._run_batch(context, run, propose, batch, proxy or context.model)
            except KeyboardInterrupt:
                self.save(context)
                raise
            status = f"{name}, accuracy at most {self.accuracy:.1%}"
            context.update_progress(progress_weight * len(batch.indices) / len(pending), status)
            if time.monotonic() - self._save_time > _SAVE_INTERVAL_SECONDS:
                self.save(context)
        if not len(pending):
            context.update_progress(progress_weight, name)
        return run.gain

    def run_attack(
        self,
        context: EvaluationContext,
        name: str,
        attack: Attack,
        *,
        proxy: AttackedModel | None = None,
        progress_weight: float = 0,
        is_repeatable: bool = False,
    ) -> float:
        """Call `run` with a plain `attack`, which is aimed at `proxy` if the attacker lacks the evaluated model."""

        def propose(batch: ImageBatch) -> Proposal:
            if proxy is not None:
                batch = replace(context, model=proxy).build_batch(batch.indices)
            return Proposal(attack(proxy or context.model, batch.feasible_set, batch.criterion))

        return self.run(
            context, name, propose, progress_weight=progress_weight, proxy=proxy, is_repeatable=is_repeatable
        )

    def add_images(self, context: EvaluationContext, name: str, images: Tensor) -> float:
        """Call `run` with `images` [N,C,H,W] that were made elsewhere."""
        return self.run(context, name, lambda batch: Proposal(to_float(images[batch.indices])), is_repeatable=True)

    def save(self, context: EvaluationContext) -> None:
        """Store the state, with only those images that differ from the clean ones."""
        if context.state_store.directory is not None:
            indices = context.scorer.is_perturbed(self.images).nonzero().flatten()
            runs = encode_text(json.dumps({name: asdict(run) for name, run in self._runs.items()}))
            tensors = {"indices": indices, "images": self.images[indices], "runs": runs}
            context.state_store.write(
                tensors | {name: getattr(self, name) for name in _SAVED_TENSORS}, self.threat_model
            )
        self._save_time = time.monotonic()

    def _run_batch(
        self,
        context: EvaluationContext,
        run: _Run,
        propose: Callable[[ImageBatch], Proposal],
        batch: ImageBatch,
        differentiated_model: AttackedModel,
    ) -> None:
        start_time = time.perf_counter()
        gradient_count = differentiated_model.gradient_count
        query_count = context.model.query_counter.spent
        with seeds.seeded(context.seed, "attacker", self.threat_model, run.record.name, int(batch.indices[0])):
            proposal = propose(batch)
            query_count = context.model.query_counter.spent - query_count
            candidates = proposal.images.detach().to(batch.feasible_set.clean)
            images = clip_perturbation(candidates, batch.feasible_set)
            probability = context.model.estimate_success_probability(images, batch.criterion)
        over_budget_count = int((images != candidates).flatten(1).any(1).sum())
        previous_accuracy = self.accuracy
        self._keep_better_images(batch.indices, proposal._replace(images=images), probability.cpu())
        run.pending = run.pending[len(batch.indices) :]
        run.gain += previous_accuracy - self.accuracy
        run.record = replace(
            run.record,
            accuracy=self.accuracy,
            gradients=run.record.gradients + differentiated_model.gradient_count - gradient_count,
            queries=run.record.queries + query_count,
            seconds=run.record.seconds + time.perf_counter() - start_time,
            over_budget=run.record.over_budget + over_budget_count,
        )

    def _keep_better_images(self, indices: Tensor, proposal: Proposal, probability: Tensor) -> None:
        proposal = Proposal(*(None if tensor is None else tensor.cpu() for tensor in proposal))  # type: ignore[arg-type]
        value = torch.full_like(probability, -torch.inf) if proposal.value is None else proposal.value
        best_probability = self.success_probability[indices]
        is_better = torch.where(
            probability == best_probability, value >= self.value[indices], probability > best_probability
        )
        self.images[indices[is_better]] = proposal.images[is_better]
        self.success_probability[indices[is_better]] = probability[is_better]
        self.value[indices[is_better]] = value[is_better]
        if proposal.fools_surrogate is not None:
            self.fools_surrogate[indices] |= proposal.fools_surrogate
        if proposal.has_zero_gradient is not None:
            self.has_zero_gradient[indices] &= proposal.has_zero_gradient
        if proposal.target_classes is not None:
            self.target_classes[indices] = -1
            self.target_classes[indices, : proposal.target_classes.shape[1]] = proposal.target_classes
