"""Describes the training pictures and questions by a Gaussian each (Lee et al. 2018), with a covariance of low rank.

The description is handed on with the model. So it has one mean, one spread and far fewer axes than there are
pictures, and each of those is computed over all the pictures.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..answering.predictor import Output, Predictor
from ..features.joining import Questions, thinned
from ..models.abstention import Ellipsoids, Familiarity
from ..models.answers import Choices, Offer

FEWEST_PICTURES = 20
MOST_QUESTIONS = 10_000
VECTORS_PER_AXIS = 50
PICTURES_PER_AXIS = 10
MOST_AXES = 128
FOLDS = 5
PICTURES_INSIDE = 0.985  # the share of new ones from the same source that count as familiar
QUESTIONS_INSIDE = 0.98
LEAST_RADIUS = 0.1  # of a vector's length, or a checklist's model would refuse a question for a rounding error


def familiarity_with(predictor: Predictor, training: Questions, earlier: Familiarity | None) -> Familiarity | None:
    """What was familiar to the model that it started from, and the training data too if that has enough pictures."""
    sample = training.select(thinned(list(range(len(training))), MOST_QUESTIONS))
    groups = np.array(sample.groups())
    if len(set(groups)) < FEWEST_PICTURES or predictor.model.config.blind:
        return earlier
    mean_region, mean_word = map(torch.stack, zip(*predictor.map(sample, _means), strict=True))
    distinct = np.unique(sample.pictures, return_index=True)[1]
    pictures = _enclosing(mean_region[distinct], groups[distinct], PICTURES_INSIDE)
    questions = _enclosing(mean_word, groups, QUESTIONS_INSIDE)
    if earlier is None:
        return Familiarity(pictures, questions)
    return Familiarity(_joined(earlier.pictures, pictures), _joined(earlier.questions, questions))


def _means(offer: Offer, output: Output, choices: Choices) -> list[tuple[Tensor, Tensor]]:
    return list(zip(output["mean_region"].cpu(), output["mean_word"].cpu(), strict=True))


def _enclosing(vectors: Tensor, groups: np.ndarray, share: float) -> Ellipsoids:
    """An ellipsoid that holds this share of the vectors of pictures that it was not fitted to."""
    pictures = np.unique(groups, return_inverse=True)[1]
    rank = max(1, min(len(vectors) // VECTORS_PER_AXIS, len(set(pictures)) // PICTURES_PER_AXIS, MOST_AXES))
    distances: list[Tensor] = []
    for fold in range(FOLDS):
        is_held = torch.from_numpy(pictures % FOLDS == fold)
        fitted = _gaussian(vectors[~is_held], rank)
        distances += map(fitted, vectors[is_held].split(64))
    ellipsoid = _gaussian(vectors, rank)
    ellipsoid.radii *= max(1, float(torch.cat(distances).quantile(share, interpolation="higher")))
    return ellipsoid


def _gaussian(vectors: Tensor, rank: int) -> Ellipsoids:
    """Probabilistic PCA (Tipping and Bishop 1999) of the standardised vectors."""
    width = vectors.shape[1]
    rank = min(rank, (width + 1) // 2)
    least = LEAST_RADIUS * vectors.square().mean().sqrt().clamp(min=1e-6)
    centre = vectors.mean(0)
    spread = (vectors.var(0) + least**2).sqrt()
    standard = (vectors - centre) / spread
    covariance = standard.T @ standard / len(vectors) + torch.diag((least / spread) ** 2)
    variances, directions = torch.linalg.eigh(covariance.double())  # the least first
    rest = variances[: max(width - rank, 1)].mean()

    gaussian = Ellipsoids(1, rank, width)
    gaussian.centres[0] = centre
    gaussian.radii[0] = spread * rest.sqrt()
    gaussian.axes[0] = (directions[:, -rank:] * (1 - rest / variances[-rank:]).clamp(min=0).sqrt()).T
    return gaussian


def _joined(*parts: Ellipsoids) -> Ellipsoids:
    rank = max(part.axes.shape[1] for part in parts)
    axes = torch.cat([F.pad(part.axes.float().cpu(), (0, 0, 0, rank - part.axes.shape[1])) for part in parts])
    joined = Ellipsoids(*axes.shape)
    joined.axes = axes
    joined.centres = torch.cat([part.centres.float().cpu() for part in parts])
    joined.radii = torch.cat([part.radii.float().cpu() for part in parts])
    return joined
