"""Running a user's module without changing it: its modes, buffers, parameters, gradients and hooks."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_BACKWARD_HOOKS = "_backward_hooks", "_backward_pre_hooks"
_MAX_PRECAUTIONARY_COPY_SIZE = 4096


def use_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Run the block with `model` in the mode in which it is evaluated, and restore every submodule's mode afterwards.

    A user's module in training mode is used after its own `eval()`. One whose root is already in evaluation mode is
    used as given, with any dropout that its owner left on. Athena's own wrappers (ensembles, members, transformations,
    adapters) are transparent: the rule is applied to each user's module inside them.
    """
    switched_modules: list[nn.Module] = []
    custom_roots: list[nn.Module] = []
    _find_training_modules(model, switched_modules, custom_roots)
    return _switch_modes(switched_modules, custom_roots) if switched_modules or custom_roots else nullcontext()


@contextmanager
def _switch_modes(switched_modules: list[nn.Module], custom_roots: list[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for root in custom_roots for module in root.modules()]
    flags = [(parameter, parameter.requires_grad) for root in custom_roots for parameter in root.parameters()]
    try:
        for module in switched_modules:
            vars(module)["training"] = False
        for root in custom_roots:
            with suppress(NotImplementedError):  # the module of an exported program has its mode compiled in
                root.eval()
            vars(root)["training"] = False
        yield
    finally:
        for root in custom_roots:
            with suppress(NotImplementedError):
                root.train()  # reverts what `eval()` did besides the modes, such as merging low-rank adapters
        for module, was_training in modes:
            vars(module)["training"] = was_training
        for parameter, required_grad in flags:
            if parameter.requires_grad != required_grad:
                parameter.requires_grad_(required_grad)
        for module in switched_modules:
            vars(module)["training"] = True


def _find_training_modules(model: nn.Module, switched_modules: list[nn.Module], custom_roots: list[nn.Module]) -> None:
    """Collect the modules whose flag `eval()` would clear, or else the root, where `train` or `eval` is overridden."""
    if _is_wrapper_type(type(model)):  # type: ignore[arg-type]
        if model.training:
            switched_modules.append(model)
        for child in model._modules.values():
            if child is not None:
                _find_training_modules(child, switched_modules, custom_roots)
    elif model.training and model not in custom_roots:
        modules = _list_modules(model)
        if any(map(_overrides_mode_methods, modules)):
            custom_roots.append(model)
        else:
            switched_modules.extend(module for module in modules if module.training)


@cache
def _is_wrapper_type(module_type: type) -> bool:
    packages = [base.__module__.split(".")[:2] for base in module_type.__mro__]
    is_own_type = any(package[0] == "athena" and package[-1] != "networks" for package in packages)
    return is_own_type or module_type in (nn.ModuleList, nn.ModuleDict)


def _list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `list(model.modules())` several times faster, since no names are built."""
    modules = [model]
    visited_ids = {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in visited_ids:
                visited_ids.add(id(child))
                modules.append(child)
    return modules


def _overrides_mode_methods(module: nn.Module) -> bool:
    module_type = type(module)
    is_inherited = module_type.train is nn.Module.train and module_type.eval is nn.Module.eval
    return not is_inherited or "train" in vars(module) or "eval" in vars(module)


@dataclass(frozen=True, eq=False)
class _Slot:
    """The attribute `name` of `module`, which is stored in the dictionary `store_name`."""

    module: nn.Module
    store_name: str
    name: str

    @property
    def store(self) -> dict[str, Any]:
        return getattr(self.module, self.store_name)


class StateGuard:
    """Keeps forward passes from modifying `network`, and makes them differentiable with respect to the input.

    The first pass protects every tensor, and records which ones it modified. Later passes protect only those, and
    the small buffers of custom layers, which may be updated only now and then. Tensors that were created under
    `torch.inference_mode` are replaced by copies that autograd accepts. Backward hooks, such as those that Opacus
    leaves on, are suspended.

    Attributes:
        has_side_effects: Whether the first pass modified the network.
    """

    def __init__(self, network: nn.Module) -> None:
        self.has_side_effects = False
        self._is_probed = False
        self._slots: list[_Slot] = []
        self._parameters: list[Tensor] = []
        for module in _list_modules(network):
            self._slots += [_Slot(module, "__dict__", name) for name in _BACKWARD_HOOKS if vars(module).get(name)]
            for store_name in ("_parameters", "_buffers", "__dict__"):
                for name, value in getattr(module, store_name).items():
                    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_meta:
                        continue
                    if isinstance(value, nn.Parameter) and not value.is_inference():
                        self._parameters.append(value)  # an optimizer may refer to it, so it can't be replaced
                    else:
                        self._slots.append(_Slot(module, store_name, name))

    @property
    def is_needed(self) -> bool:
        """Whether `protect_state` has anything to protect."""
        return bool(self._slots or self._parameters)

    @contextmanager
    def protect_state(self) -> Iterator[None]:
        """Run one forward pass in the block, and leave the network as it was."""
        originals = [slot.store.get(slot.name) for slot in self._slots]
        with torch.inference_mode(False):
            copies = [_copy_value(value) for value in originals]
        backups = [_ParameterBackup(parameter) for parameter in dict.fromkeys(self._parameters)]
        slots = self._slots
        for slot, copy in zip(slots, copies, strict=True):
            slot.store[slot.name] = copy
        try:
            yield
            if not self._is_probed:
                values = list(zip(slots, originals, copies, strict=True))
                modified_slots = {slot for slot, original, copy in values if _is_modified(slot, original, copy)}
                self._slots = [slot for slot, value, _ in values if slot in modified_slots or _needs_copy(slot, value)]
                self._parameters = [backup.parameter for backup in backups if backup.is_modified()]
                self.has_side_effects = bool(modified_slots or self._parameters)
                self._is_probed = True
        finally:
            for slot, original in zip(slots, originals, strict=True):
                slot.store[slot.name] = original
            for backup in backups:
                backup.restore()


def _copy_value(value: object) -> object:
    if isinstance(value, Tensor):
        return value.clone()
    return OrderedDict() if isinstance(value, dict) else value


def _is_modified(slot: _Slot, original: Any, copy: Any) -> bool:
    is_replaced = slot.store.get(slot.name) is not copy
    if is_replaced:
        return True
    # Batch normalization updates its buffers without a new version.
    return isinstance(original, Tensor) and (copy._version > 0 or not copy.equal(original))


def _needs_copy(slot: _Slot, value: object) -> bool:
    """Whether `value` is replaced in every pass, although the first one did not modify it."""
    if not isinstance(value, Tensor) or value.is_inference():
        return True
    is_library_layer = isinstance(slot.module, nn.modules.batchnorm._NormBase)
    is_library_layer |= type(slot.module).__module__.startswith(("torch.nn.", "athena."))
    return slot.store_name == "_buffers" and not is_library_layer and value.numel() <= _MAX_PRECAUTIONARY_COPY_SIZE


class _ParameterBackup:
    """The value, `.grad` and `requires_grad` of a parameter, which test-time adaptation modifies."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.data = parameter.data
        self.value = parameter.detach().clone()
        self.gradient = parameter.grad
        self.requires_grad = parameter.requires_grad
        parameter.grad = None

    def is_modified(self) -> bool:
        parameter = self.parameter
        has_same_flags = parameter.grad is None and parameter.requires_grad == self.requires_grad
        return not (has_same_flags and self.value.equal(parameter))

    def restore(self) -> None:
        if not self.data.equal(self.value):
            self.data.copy_(self.value)
        self.parameter.data = self.data
        self.parameter.grad = self.gradient
        self.parameter.requires_grad = self.requires_grad
