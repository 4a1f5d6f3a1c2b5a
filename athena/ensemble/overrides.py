"""Detection and tracking of overridden methods.

Inherited prediction methods call an override, so that they agree with it. The override may in turn call them, and they
must then not call it back.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from torch import nn

_overriding_instance: ContextVar[object] = ContextVar("overriding_instance", default=None)


def track_override(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method`, with `is_in_override` true for its instance while it runs."""

    @wraps(method)
    def run_method(self: object, *args: Any, **kwargs: Any) -> Any:
        token = _overriding_instance.set(self)
        try:
            return method(self, *args, **kwargs)
        finally:
            _overriding_instance.reset(token)

    return run_method


def is_in_override(instance: object) -> bool:
    """Return whether a tracked method of `instance` is running."""
    return _overriding_instance.get() is instance


def is_overridden(instance: object, base_class: type, *method_names: str) -> bool:
    """Return whether `instance` or its class replaces any of the methods `method_names` of `base_class`."""
    return any(
        name in vars(instance) or getattr(type(instance), name) is not getattr(base_class, name)
        for name in method_names
    )


def is_unmodified(module: nn.Module, module_class: type) -> bool:
    """Return whether calling `module` runs the `forward` of exactly `module_class`, with no hook or override."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) is module_class and not has_hooks and "forward" not in vars(module)
