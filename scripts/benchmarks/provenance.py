"""Measure how well a provenance record recognizes its images, for docs/data.md."""

import math
import time

import click
import numpy as np
import torch

import athena
from athena.data import perceptual_hashes
from athena.data.provenance import extend_provenance
from tests.data.support import reencode_images

ENCODINGS = {
    "JPEG 95": {"quality": 95},
    "JPEG 75": {"quality": 75},
    "JPEG 50": {"quality": 50},
    "2x": {"scale": 2},
    "0.75x": {"scale": 0.75},
    "0.5x": {"scale": 0.5},
}
COPY_COUNT = 300
INVERSION_COUNT = 100


def measure_inversion_rate(train, public):
    """Return the fraction of hashes whose features a search finds, given `public` images of the same distribution.

    The search starts from the ten public images with the closest hashes, and maximizes a smooth agreement with the
    hash under a Gaussian prior. It succeeds if its best result is within twice the match radius.
    """
    features = perceptual_hashes.compute_features(train)
    radii = perceptual_hashes.choose_match_radii(features, min(train.shape[1:]))
    radius = radii.max()
    targets = torch.from_numpy(features[radii == radius][:INVERSION_COUNT])
    public_features = torch.from_numpy(perceptual_hashes.compute_features(public))
    matrix, dither = map(torch.from_numpy, perceptual_hashes.build_projection(radius))
    precision = torch.linalg.inv(public_features.T.cov() + 0.05 * torch.eye(len(matrix)))

    def compute_signs(values):
        return torch.sin(math.pi * (values @ matrix + dither)).sign()

    def compute_scores(values):
        agreement = (torch.sin(math.pi * (values @ matrix + dither)) * compute_signs(targets)[:, None]).mean(2)
        centered = values - public_features.mean(0)
        return agreement - 0.0015 * (centered @ precision * centered).sum(2)

    start_indices = (compute_signs(targets) @ compute_signs(public_features).T).topk(10).indices
    candidates = public_features[start_indices].requires_grad_()
    optimizer = torch.optim.Adam([candidates], 0.3, maximize=True)
    for _ in range(150):
        optimizer.zero_grad()
        compute_scores(candidates).sum().backward()
        candidates.grad *= public_features.std(0) > 0
        optimizer.step()
    best_candidates = candidates[torch.arange(len(targets)), compute_scores(candidates).argmax(1)]
    return float(((best_candidates - targets).norm(dim=1) < 2 * radius).float().mean())


@click.command(help=__doc__)
@click.argument("sources", nargs=-1, required=True)
def main(sources):
    torch.set_num_threads(1)
    columns = ["dataset", "images", "test matches", *ENCODINGS, "inverted", "record", "look up", "bytes per image"]
    print("|", " | ".join(columns), "|")
    for source in sources:
        train = athena.load_data(source)
        test = athena.load_data(source, "test")
        timestamps = [time.process_time()]
        provenance = extend_provenance(None, train, "training")
        timestamps.append(time.process_time())
        match_count = int(provenance.find_fitted_images(test).sum())
        timestamps.append(time.process_time())
        copies = (reencode_images(train.sample(COPY_COUNT), **encoding) for encoding in ENCODINGS.values())
        cells = [
            source,
            f"{len(train):,}",
            f"{match_count} of {len(test):,}",
            *(f"{provenance.find_fitted_images(copy).float().mean():.1%}" for copy in copies),
            f"{measure_inversion_rate(train, test):.0%}",
            *(f"{seconds:.1f} s" for seconds in np.diff(timestamps)),
            f"{len(provenance.model_dump_json()) / len(train):.0f}",
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
