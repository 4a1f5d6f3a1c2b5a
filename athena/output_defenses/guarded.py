"""Any model as a function to probabilities, with or without output defenses."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from athena.classifiers import Classifier, as_classifier
from athena.core.errors import AthenaError
from athena.core.inputs import as_pixels, as_tensor, to_float
from athena.output_defenses.admission import Monitor, QueryAdmission
from athena.output_defenses.postprocessing import OutputPostprocessor
from athena.output_defenses.prediction import predict_labels, predict_probabilities


class Guarded(nn.Module):
    """A model behind output defenses. With an image model it is a `Classifier`.

    Output defenses never change a label, and a white-box attacker sends no queries. So `athena.evaluate` attacks
    `unguarded_model`, and reports the robustness of that.

    Args:
        model: An image classifier, a fitted scikit-learn classifier, or a function from a batch to probabilities.
        query_budget: The total number of inputs that one client may send, or None for no limit.
        monitor: A detector of anomalous query sequences.
        **outputs: The fields of `OutputPostprocessor`: `labels_only`, `top_k`, `decimals` and `noise`.

    Raises:
        AthenaError: If `model` is none of these, or an option is out of range.
    """

    def __init__(
        self, model: Any, *, query_budget: int | None = None, monitor: Monitor | None = None, **outputs: Any
    ) -> None:
        super().__init__()
        self.model = as_classifier(model) if isinstance(model, nn.Module) else model
        self.postprocessor = OutputPostprocessor(**outputs)
        self.admission = QueryAdmission(query_budget, monitor)
        self.shape = getattr(self.model, "shape", None)
        self.classes = getattr(self.model, "classes", None)
        self.is_randomized = getattr(self.model, "is_randomized", False)
        self.training = False
        self._compute_probabilities = as_probability_function(self.model)

    @property
    def unguarded_model(self) -> Any:
        """The model without any output defense."""
        return remove_output_defenses(self.model)

    def forward(self, inputs: object, client: Hashable = None) -> Tensor:
        """Return the probabilities that a client receives.

        Args:
            inputs: A batch of images, or of feature rows.
            client: The identity to which the query budget and the monitor apply.

        Returns:
            [N,K] float64 probabilities on the CPU, without a gradient. Withheld values and rejected inputs are zero.

        Raises:
            QueryRefusedError: If the client is flagged, or would exceed its budget.
        """
        return self.postprocessor.apply(self._compute_probabilities(self._admit_inputs(inputs, client)))

    def predict(self, images: object, client: Hashable = None) -> Tensor:
        """Return the model's labels [N], with -1 for a rejection. `images` count as queries of `client`.

        Raises:
            QueryRefusedError: If the client is flagged, or would exceed its budget.
        """
        batch = self._admit_inputs(images, client)
        if isinstance(self.model, Classifier):
            return predict_labels(self.model, batch).labels.to(batch.device)
        return self._compute_probabilities(batch).argmax(1)

    def get_surrogates(self) -> dict[str, nn.Module]:
        """Return the unguarded model by name, if it is a module, since `forward` has no gradient."""
        return {"unguarded model": self.unguarded_model} if isinstance(self.unguarded_model, nn.Module) else {}

    def _admit_inputs(self, inputs: object, client: Hashable) -> Tensor:
        """Return `inputs` as a batch, after counting them as queries of `client`."""
        is_image_model = isinstance(self.unguarded_model, nn.Module)
        batch = as_pixels(inputs, shape=self.shape) if is_image_model else as_tensor(inputs, "inputs")
        self.admission.admit_queries(batch, client)
        return batch


def remove_output_defenses(model: Any) -> Any:
    """Return the innermost model of a `Guarded`, or else `model` itself."""
    return model.unguarded_model if isinstance(model, Guarded) else model


def as_probability_function(model: Any) -> Callable[[Tensor], Tensor]:
    """Convert a model to a function from a batch to float64 probabilities [N,K] on the CPU.

    Args:
        model: As for `Guarded`, or a `Guarded`. An estimator without `predict_proba` gives one-hot rows.

    Raises:
        AthenaError: If `model` is not a module, an estimator or a function.
    """
    if isinstance(model, Guarded):
        return model
    if isinstance(model, nn.Module):
        return partial(_compute_image_probabilities, as_classifier(model))
    if hasattr(model, "classes_") and not hasattr(model, "predict_proba"):
        return lambda rows: torch.from_numpy(model.predict(rows.numpy())[:, None] == model.classes_).double()
    function = getattr(model, "predict_proba", model)
    if not callable(function):
        raise AthenaError(f"model must be a module, a fitted classifier or a function, got {type(model).__name__}.")
    return partial(_compute_function_probabilities, function)


def _compute_image_probabilities(classifier: Any, images: Tensor) -> Any:
    return predict_probabilities(classifier, images).probabilities


def _compute_function_probabilities(function: Callable[[Any], Any], inputs: Tensor) -> Tensor:
    """Call `function` on `inputs` as a NumPy array, and validate its result."""
    output = function(to_float(inputs.detach().cpu()).numpy())
    probabilities = as_tensor(output, "model's output").detach().cpu().double()
    if probabilities.ndim == 1 or probabilities.shape[1:] == (1,):  # the probability of the second of two classes
        probabilities = torch.stack([1 - probabilities.flatten(), probabilities.flatten()], 1)
    is_in_range = ((probabilities >= 0) & (probabilities <= 1 + 1e-6)).all()
    if probabilities.ndim != 2 or len(probabilities) != len(inputs) or not is_in_range:
        raise AthenaError(
            f"The function must return probabilities in [0,1] of shape ({len(inputs)}, classes), "
            f"got shape {tuple(probabilities.shape)}."
        )
    return probabilities
