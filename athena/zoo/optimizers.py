"""Muon, AdamW and SGD, with all state on the device so that a step can be captured in a CUDA graph."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from athena.core.hardware import use_precision

OptimizerName = Literal["muon", "adamw", "sgd"]

_MOMENTUM = 0.9
_MUON_MOMENTUM = 0.8
_MUON_UPDATE_RMS = 0.06
_MIN_MUON_RANK = 16
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 4


class Optimizer:
    """Updates the trainable parameters of a network from their `.grad`.

    "muon" (Jordan et al. 2024) orthogonalizes the momentum of each hidden convolution and dense layer, and leaves the
    other parameters to AdamW, without weight decay. Its updates have the same RMS for every shape (Liu et al. 2025),
    so one learning rate suits all layers. A network with no hidden layer gets plain AdamW.
    "sgd" has Nesterov momentum.

    Args:
        name: The algorithm.
        network: The network, on its final device and in its final memory layout.
        weight_decay: Decoupled for "muon" and "adamw", and an L2 penalty for "sgd".

    Attributes:
        parameters: The trainable parameters.
        state: Every tensor that a checkpoint must hold. Steps update them in place.
    """

    def __init__(self, name: OptimizerName, network: nn.Module, weight_decay: float) -> None:
        self._name = name
        self._weight_decay = weight_decay
        self.parameters: list[Tensor] = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._muon_weights = set(_find_hidden_weights(network) if name == "muon" else ())
        adamw_parameters = [] if name == "sgd" else [p for p in self.parameters if p not in self._muon_weights]
        self._momenta = {parameter: torch.zeros_like(parameter) for parameter in self.parameters}
        self._second_moments = {parameter: torch.zeros_like(parameter) for parameter in adamw_parameters}
        self._step_counts = {parameter: parameter.new_zeros((), dtype=torch.float32) for parameter in adamw_parameters}
        self.state = [*self._momenta.values(), *self._second_moments.values(), *self._step_counts.values()]

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        """Apply and clear the gradients. `learning_rate` is a float32 scalar on the device of the parameters."""
        parameters = []
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                continue
            if parameter in self._muon_weights:
                self._apply_muon(parameter, parameter.grad, learning_rate)
            else:
                parameters.append(parameter)
                gradients.append(parameter.grad)
            parameter.grad = None
        if parameters:
            apply_update = self._apply_sgd if self._name == "sgd" else self._apply_adamw
            apply_update(parameters, gradients, learning_rate)

    def _apply_muon(self, weight: Tensor, gradient: Tensor, learning_rate: Tensor) -> None:
        momentum = self._momenta[weight].lerp_(gradient, 1 - _MUON_MOMENTUM)
        direction = gradient.lerp_(momentum, _MUON_MOMENTUM)
        if not weight.is_contiguous():  # a channels-last kernel flattens without a copy in this order
            weight = weight.movedim(1, -1)
            direction = direction.movedim(1, -1)
        matrix = direction.flatten(1)
        scale = _MUON_UPDATE_RMS * math.sqrt(max(matrix.shape))
        update = orthogonalize_matrix(matrix).reshape(weight.shape).add_(weight, alpha=self._weight_decay / scale)
        weight.addcmul_(update, learning_rate, value=-scale)

    # The functional forms, unlike the optimizer classes, don't spend seconds on importing torch's compiler.
    def _apply_adamw(self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: Tensor) -> None:
        adamw(
            parameters,
            gradients,
            exp_avgs=[self._momenta[parameter] for parameter in parameters],
            exp_avg_sqs=[self._second_moments[parameter] for parameter in parameters],
            max_exp_avg_sqs=[],
            state_steps=[self._step_counts[parameter] for parameter in parameters],
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0 if self._muon_weights else self._weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _apply_sgd(self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: Tensor) -> None:
        sgd(
            parameters,
            gradients,
            [self._momenta[parameter] for parameter in parameters],
            fused=True,
            weight_decay=self._weight_decay,
            momentum=_MOMENTUM,
            lr=learning_rate,
            dampening=0,
            nesterov=True,
            maximize=False,
        )


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` [R,C] with the same singular vectors, and its larger singular values moved close to 1.

    The Newton-Schulz iteration runs on the Gram matrix of the shorter side, so only two products involve the longer
    one. That squares the condition number, and therefore needs true float32.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    with use_precision(matrix.device, use_bfloat16=False):
        gram = matrix @ matrix.T
        squared_norm = gram.norm() + 1e-24
        gram = gram / squared_norm
        product = squared_norm.rsqrt()
        for iteration in range(_NEWTON_SCHULZ_ITERATIONS):
            factor = torch.addmm(gram, gram, gram, beta=linear, alpha=quadratic)
            factor.diagonal().add_(constant)
            product = factor @ product if iteration else factor * product
            if iteration < _NEWTON_SCHULZ_ITERATIONS - 1:
                gram = factor @ gram @ factor
        return product @ matrix


def _find_hidden_weights(network: nn.Module) -> list[Tensor]:
    """Return the weights of all convolutions and dense layers but the output layer and those of low rank."""
    layers = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    weights = [layer.weight for layer in layers[:-1]]
    return [weight for weight in weights if min(len(weight), weight[0].numel()) >= _MIN_MUON_RANK]
