"""An evaluation on a Ray cluster: the same job on shards of the images, and their results joined."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from athena.core.intervals import ProportionEstimate
from athena.core.progress import ProgressCallback, track_progress
from athena.core.workers import Workers
from athena.data import Data
from athena.evaluation.context import EvaluationContext
from athena.evaluation.external_attacks import ParsedAttacks
from athena.evaluation.results import EvaluationResult, MemberResult
from athena.evaluation.state_store import EvaluationStateStore, encode_text

_SHARD_SIZE = 125
_OUTCOMES_BY_SEVERITY = ("passed", "escalated", "failed")

EvaluationJob = Callable[..., EvaluationResult]


class _Shard(NamedTuple):
    first_index: int
    data: Data
    options: dict[str, Any]


def evaluate_on_cluster(
    job: EvaluationJob,
    model: nn.Module,
    context: EvaluationContext,
    external: ParsedAttacks,
    start: EvaluationResult | None,
    address: str,
    title: str,
    show_progress: bool,
) -> EvaluationResult:
    """Run `job(model, data, ...)` on each shard at the Ray `address`. Only this process stores finished shards."""
    store = context.state_store.narrow(getattr(job, "keywords", {}).get("threat_models"), *external.images.values())
    if external.attack_objects:
        store = EvaluationStateStore(None)
    shards = []
    for indices in torch.arange(len(context.data)).chunk(-(-len(context.data) // _SHARD_SIZE)):
        options = {
            "attacks": {name: images[indices] for name, images in external.images.items()} | external.attack_objects,
            "target": None if context.targets is None else context.targets[indices],
            "mask": None if context.mask is None else context.mask[indices],
            "start": start and replace(start, adversarial=start.adversarial[indices], correct=start.correct[indices]),
        }
        shards.append(_Shard(int(indices[0]), context.data[indices], options))
    finished = {shard.first_index: saved for shard in shards if (saved := store.read("shard", shard.first_index))}
    pending_shards = [shard for shard in shards if shard.first_index not in finished]
    workers = Workers([context.model.device], 1, address)
    with track_progress(title, len(pending_shards), show=show_progress) as update_progress:
        for shard, tensors in workers.run(_evaluate_shard, pending_shards, (job, model), update_progress):
            store.write(tensors, "shard", shard.first_index)
            finished[shard.first_index] = tensors
    return join_results([decode_result(finished[shard.first_index]) for shard in shards])


def join_results(parts: Sequence[EvaluationResult]) -> EvaluationResult:
    """Return one result for the images of all `parts`. A failure indicator that failed in any part has failed."""
    first = parts[0]
    sizes = [len(part.correct) for part in parts]

    def average(values: Sequence[float]) -> float:
        return sum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)

    def pool(get_estimate: Callable[[EvaluationResult], ProportionEstimate]) -> ProportionEstimate:
        return ProportionEstimate.from_mean(average([get_estimate(part).value for part in parts]), sum(sizes))

    def pool_by_name(field_name: str) -> dict[str, ProportionEstimate]:
        return {name: pool(lambda part: getattr(part, field_name)[name]) for name in getattr(first, field_name)}  # noqa: B023

    return replace(
        first,
        clean=pool(lambda part: part.clean),
        worst_case=pool(lambda part: part.worst_case),
        by_threat_model=pool_by_name("by_threat_model"),
        external=pool_by_name("external"),
        retry=pool(lambda part: part.retry or part.worst_case) if any(part.retry for part in parts) else None,
        certified=first.certified and pool(lambda part: part.certified or part.worst_case),
        inconclusive=" ".join(dict.fromkeys(filter(None, (part.inconclusive for part in parts)))) or None,
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        checks=[
            max(indicators, key=lambda indicator: _OUTCOMES_BY_SEVERITY.index(indicator.outcome))
            for indicators in zip(*(part.checks for part in parts), strict=True)
        ],
        attempts=[
            replace(record, name=f"shard {number}: {record.name}")
            for number, part in enumerate(parts, 1)
            for record in part.attempts
        ],
        members=[
            MemberResult(rows[0].name, average([row.clean for row in rows]), average([row.adversarial for row in rows]))
            for rows in zip(*(part.members for part in parts), strict=True)
        ],
        adversarial=torch.cat([part.adversarial for part in parts]),
        correct=torch.cat([part.correct for part in parts]),
    )


def _evaluate_shard(
    shard: _Shard, shared: tuple[EvaluationJob, nn.Module], device: torch.device, update_progress: ProgressCallback
) -> dict[str, Tensor]:
    job, model = shared
    return encode_result(job(model, shard.data, **shard.options))


def encode_result(result: EvaluationResult) -> dict[str, Tensor]:
    """Return `result` as tensors for an `EvaluationStateStore`."""
    return {
        "json": encode_text(json.dumps(result.to_json())),
        "adversarial": result.adversarial,
        "correct": result.correct,
    }


def decode_result(tensors: dict[str, Tensor]) -> EvaluationResult:
    """Return the result that `encode_result` gave `tensors` for."""
    content = json.loads(tensors["json"].numpy().tobytes())
    return EvaluationResult.from_json(content, tensors["adversarial"], tensors["correct"])
