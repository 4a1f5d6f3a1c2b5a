"""From the final worst case to an `EvaluationResult`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from athena.attacks.scorer import SCORING_SAMPLE_COUNT
from athena.classifiers.matching import find_fitted_images
from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.intervals import ProportionEstimate
from athena.ensemble.certificates import certify_robustness, is_certifiable
from athena.evaluation.context import EvaluationContext
from athena.evaluation.results import AttackRecord, EvaluationResult, FailureIndicator, MemberResult
from athena.evaluation.worst_case import WorstCase


def build_result(
    context: EvaluationContext,
    worst_case: WorstCase,
    effort: str,
    indicators: list[FailureIndicator],
    earlier_records: Sequence[AttackRecord],
) -> EvaluationResult:
    """Score the white-box `worst_case` on draws that no attack has seen, and describe it.

    Raises:
        AthenaError: If an attack has broken a certified image.
    """
    model = context.model
    is_correct = context.score(worst_case.images, "result")
    correct = is_correct.float().mean(0)
    accuracy = ProportionEstimate.from_outcomes(correct)
    clean_accuracy = ProportionEstimate.from_outcomes(context.scorer.is_clean_correct.float().mean(0))
    records = [*earlier_records, *worst_case.records]
    if model.is_randomized:
        query_count = is_correct.numel()
        records.append(
            AttackRecord("scoring on new draws", "white-box", len(correct), accuracy.value, 0, query_count, 0, 0)
        )
    # A failed attack can only overstate accuracy, so an accuracy of zero needs no trust.
    doubts = [indicator.detail for indicator in indicators if indicator.outcome == "failed" and correct.any()]
    return EvaluationResult(
        threat=context.threat,
        effort=effort,
        clean=clean_accuracy,
        worst_case=accuracy,
        by_threat_model={"white-box": accuracy},
        retry=ProportionEstimate.from_outcomes(is_correct.all(0)) if model.is_randomized else None,
        inconclusive=" ".join(dict.fromkeys(doubts)) or None,
        seconds=0.0,
        notes=[*model.notes, *_describe_caveats(context, clean_accuracy)],
        checks=indicators,
        attempts=records,
        members=_score_members(context, worst_case.images),
        adversarial=worst_case.images,
        correct=correct,
        certified=_certify(context, correct),
        is_targeted=context.targets is not None,
        is_masked=context.mask is not None,
    )


def _certify(context: EvaluationContext, correct: Tensor) -> ProportionEstimate | None:
    model = context.model.user_module
    if not is_certifiable(model, context.threat, context.data.shape):
        return None
    context.update_progress(0, "certifying")
    certificate = certify_robustness(model, context.data.pixels, context.threat, seed=context.seed, progress=False)
    is_certified = (certificate.certified & (certificate.labels == context.data.labels.to(certificate.labels))).cpu()
    broken_indices = (is_certified & (correct < 1)).nonzero().flatten().tolist()
    if broken_indices and certificate.is_deterministic:
        raise AthenaError(
            f"An attack within {context.threat} broke the certified images {format_list(broken_indices)}. "
            "The certificate's assumptions don't hold for this model, so don't rely on it."
        )
    return ProportionEstimate.from_outcomes(is_certified)


def _describe_caveats(context: EvaluationContext, clean_accuracy: ProportionEstimate) -> Iterator[str]:
    model = context.model
    yield from context.data.notes
    if context.targets is not None:
        yield "The attack is targeted: an image is robust if it is classified correctly and its target is not reached."
    if context.mask is not None:
        yield f"Perturbations are confined to a mask that covers {float(context.mask.float().mean()):.1%} of an image."
    if not model.surrogates:
        yield "The model gives no gradient, so it was evaluated by transfer and black-box attacks."
    if model.is_randomized:
        yield (
            f"The model is randomized: accuracies are expectations over up to {SCORING_SAMPLE_COUNT} new draws. The "
            "attack table has the attacker's own estimates, which are lower because it chose its images by those draws."
        )
    if model.detectors or getattr(model.classifier, "reject_class", None) is not None:
        yield "The model can reject: an attack needs a wrong and accepted prediction, and a false positive is an error."
    if fitted_count := int(find_fitted_images(model.user_module, context.data).sum()):
        yield f"The model was fitted on {fitted_count} of these images, so it will do worse on new ones."
    if clean_accuracy.high < min(0.5, max(0.1, 3 / model.class_count)):
        yield "Clean accuracy is near chance. Check the model's normalization, image size and order of classes."


def _score_members(context: EvaluationContext, adversarial: Tensor) -> list[MemberResult]:
    ensemble = context.model.ensemble
    if ensemble is None or len(ensemble.members) < 2:
        return []

    def compute_accuracies(images: Tensor) -> list[float]:
        with seeds.seeded(context.seed, "members"):
            is_correct = [
                context.model.query_logits(images[batch.indices]).argmax(2) == context.data.labels[batch.indices]
                for batch in context.iterate_batches()
            ]
        return torch.cat(is_correct, 1).double().mean(1).tolist()

    names = [member.name for member in ensemble.members]
    rows = zip(names, compute_accuracies(context.data.pixels), compute_accuracies(adversarial), strict=True)
    return [MemberResult(*row) for row in rows]
