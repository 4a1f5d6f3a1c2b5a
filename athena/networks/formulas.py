"""The scores of linear classifiers and kernel SVMs, written in torch so that they have a gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from athena.core.models import promote_predicted_classes


def build_score_function(estimator: Any) -> Callable[[Tensor], Tensor] | None:
    """Return the function from features [N,D] to the scores [N,K] of `estimator`, or None without a closed form."""
    from sklearn import linear_model, svm

    if type(estimator) in (svm.SVC, svm.NuSVC) and estimator.kernel in ("rbf", "linear", "poly"):
        return None if estimator.break_ties else _KernelSvm(estimator)
    linear_types = linear_model.LogisticRegression, linear_model.SGDClassifier, linear_model.RidgeClassifier
    if type(estimator) not in (*linear_types, svm.LinearSVC):
        return None
    weight = torch.atleast_2d(torch.tensor(estimator.coef_, dtype=torch.float32))
    bias = torch.tensor(estimator.intercept_, dtype=torch.float32)
    if len(weight) == 1:
        weight = torch.cat([-weight, weight]) / 2
        bias = torch.tensor([-0.5, 0.5]) * bias
    return partial(_compute_affine_scores, weight, bias)


def _compute_affine_scores(weight: Tensor, bias: Tensor, features: Tensor) -> Tensor:
    return nn.functional.linear(features, weight.to(features), bias.to(features))


class _KernelSvm:
    """A one-vs-one SVM. A class scores its smallest pairwise margin, and the argmax is the winner of libsvm's vote."""

    def __init__(self, svm: Any) -> None:
        self.kernel = svm.kernel
        self.gamma = svm._gamma
        self.offset = svm.coef0
        self.degree = svm.degree
        self.support_vectors = torch.tensor(svm.support_vectors_).float()
        self.support_counts = svm.n_support_.tolist()
        self.coefficients = torch.tensor(svm._dual_coef_).float()
        self.intercepts = torch.tensor(svm._intercept_).float()

    def __call__(self, features: Tensor) -> Tensor:
        class_count = len(self.support_counts)
        class_kernels = self._compute_kernel(features).split(self.support_counts, 1)
        class_coefficients = self.coefficients.to(features).split(self.support_counts, 1)
        contributions = torch.stack(  # [N, class, other class]
            [kernel @ coefficients.T for kernel, coefficients in zip(class_kernels, class_coefficients, strict=True)], 1
        )
        first, second = torch.triu_indices(class_count, class_count, 1, device=features.device)
        margins = contributions[:, first, second - 1] + contributions[:, second, first] + self.intercepts.to(features)
        pairwise_margins = features.new_full((len(features), class_count, class_count), torch.inf)
        pairwise_margins[:, first, second] = margins
        pairwise_margins[:, second, first] = -margins
        return promote_predicted_classes(4 * pairwise_margins.amin(2), (pairwise_margins > 0).sum(2).argmax(1))

    def _compute_kernel(self, features: Tensor) -> Tensor:
        vectors = self.support_vectors.to(features)
        products = features @ vectors.T
        if self.kernel == "rbf":
            return (
                self.gamma * (2 * products - features.square().sum(1, keepdim=True) - vectors.square().sum(1))
            ).exp()
        return (self.gamma * products + self.offset) ** self.degree if self.kernel == "poly" else products
