"""Training models like the user's on other data, with the zoo's jobs and workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from athena.classifiers import Classifier
from athena.core.errors import AthenaError
from athena.core.hardware import choose_device
from athena.core.progress import ProgressCallback, track_progress
from athena.data import Data
from athena.ensemble import Ensemble, Member
from athena.networks.classical import PREFIX
from athena.transforms import Transform, get, resolve_transform_set
from athena.zoo import Zoo, planning
from athena.zoo.building import read_training_recipe
from athena.zoo.jobs import MemberJob, choose_workers
from athena.zoo.private import compute_noise_multiplier
from athena.zoo.recipe import TrainingSettings


@dataclass(frozen=True)
class Retrainer:
    """The configuration with which an audit trains its ensembles. The fields are arguments of `train_zoo`."""

    transforms: Sequence[Transform]
    network: Any
    settings: TrainingSettings
    strategy: str
    seed: int
    progress: bool
    device: Any
    workers: int | None
    ray: str | None

    @classmethod
    def from_arguments(
        cls,
        default_transforms: list[str],
        *,
        like: Zoo | None = None,
        recipe: Any = None,
        transforms: Any = None,
        network: Any = None,
        device: Any = None,
        workers: int | None = None,
        ray: str | None = None,
        seed: int = 0,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """Build the configuration from the arguments of `train_zoo`.

        Args:
            default_transforms: The transformations to use if no other argument names any.
            like: A zoo whose settings apply wherever no argument overrides them. It is ignored if `recipe` is given.

        Raises:
            AthenaError: If the training of `like` is unknown, or the settings are partitioned.
        """
        if like is not None and recipe is None:
            saved_network = like.manifest.network
            if like.manifest.training is None:
                raise AthenaError("The training settings of a wrapped model are unknown. Pass recipe=, or --recipe.")
            if network is None and (saved_network.layout or saved_network.name.startswith(PREFIX)):
                raise AthenaError("Retraining this zoo needs its network factory. Pass network=, or --network.")
            overrides = {name: value for name, value in settings.items() if value is not None}
            settings = like.manifest.training.model_dump() | {"strategy": like.manifest.strategy} | overrides
            network = saved_network.name if network is None else network
            transforms = [member.transform for member in like.members] if transforms is None else transforms
        recipe = read_training_recipe(recipe, settings, network)
        if recipe.partitions:
            raise AthenaError("Audits can't retrain a partitioned zoo. Pass the settings of one member.")
        if transforms is None:
            transforms = recipe.transforms if "transforms" in recipe.model_fields_set else default_transforms
        return cls(
            transforms=resolve_transform_set(transforms),
            network=recipe.network if network is None else network,
            settings=recipe.training,
            strategy=recipe.strategy or "majority",
            seed=seed,
            progress=progress,
            device=device,
            workers=workers,
            ray=ray,
        )

    @property
    def undefended(self) -> Self:
        """The same configuration without transformations and adversarial training."""
        return replace(self, transforms=[get("clean")], settings=self.settings.replace(hardening=None))

    def load_data(self, source: object) -> Data:
        """Return the training split of `source`, at the image size that `train_zoo` would use."""
        return planning.load_for_training(source, self.network)

    def train_ensemble(self, title: str, data: Data) -> Ensemble:
        """Return an ensemble trained on all of `data`, showing progress under `title`."""
        return next(self.train_ensembles(title, data, [torch.arange(len(data))]))[1]

    def train_ensembles(self, title: str, data: Data, subsets: Sequence[Tensor]) -> Iterator[tuple[int, Ensemble]]:
        """Train one ensemble on each subset of the data.

        Args:
            title: The title of the progress display.
            data: The images.
            subsets: The sample indices of each subset.

        Yields:
            The index of a subset and its ensemble, in order of completion.
        """
        jobs = [job for index, subset in enumerate(subsets) for job in self._build_jobs(data, index, subset)]
        members_by_subset: dict[int, dict[int, Member]] = {}
        workers = choose_workers(data, self.device, self.workers, self.ray, jobs)
        with track_progress(title, len(jobs), show=self.progress) as update_progress:
            for job, member in workers.run(_run_job, jobs, data, update_progress):
                subset_index, member_index = map(int, job.name.split())
                member.name = job.transform.name
                members_by_subset.setdefault(subset_index, {})[member_index] = member.to(choose_device(self.device))
                if len(members_by_subset[subset_index]) == len(self.transforms):
                    members = [member for _, member in sorted(members_by_subset.pop(subset_index).items())]
                    yield subset_index, Ensemble(members, self.strategy, shape=data.shape, classes=data.classes)

    def _build_jobs(self, data: Data, subset_index: int, sample_indices: Tensor) -> list[MemberJob]:
        """Return a job for each member that trains on `sample_indices`, named by subset and member index."""
        settings = self.settings.replace(seed=self.seed)
        noise = None
        if settings.privacy:
            noise = compute_noise_multiplier(settings.privacy, settings, len(sample_indices), len(self.transforms))
        transforms = planning.fit_transforms(list(self.transforms), data, sample_indices, self.seed)
        return [
            MemberJob(f"{subset_index} {member_index}", transform, self.network, settings, sample_indices, noise=noise)
            for member_index, transform in enumerate(transforms)
        ]


def _run_job(job: MemberJob, data: Data, device: torch.device, update_progress: ProgressCallback) -> Member:
    return job.run(data, device, update_progress).cpu()


def compute_accuracy(classifier: Classifier, images: Tensor, labels: Tensor | int) -> float:
    """Return the fraction of `images` [N,C,H,W] that `classifier` assigns to `labels` [N], or to one label."""
    return float((classifier.predict(images).cpu() == labels).double().mean())
