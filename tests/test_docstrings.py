"""The reference is built from the docstrings of the public names, so each must document all its parameters."""

import inspect
import re
from functools import cached_property
from importlib import import_module

import pytest

PUBLIC_MODULES = ["athena", "athena.attacks", "athena.audits", "athena.transforms", "athena.report", "athena.serve"]


def is_defined_in_athena(value):
    return getattr(value, "__module__", "").startswith("athena.")


def find_undocumented_parameters(function, docstring):
    """Return the parameters of `function` that `docstring` names neither in a section's entry nor in backticks."""
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    return [name for name in names if not re.search(rf"^\s+\**(\w+, )*{name}(, \w+)*:|`\**{name}\b", docstring, re.M)]


def find_gaps(name, value):
    """Yield a description of each missing docstring or parameter of the function or class `value`."""
    if not inspect.isclass(value):
        docstring = inspect.getdoc(value)
        if not docstring:
            yield f"{name} has no docstring"
        elif callable(value) and (missing := find_undocumented_parameters(value, docstring)):
            yield f"{name} does not document {', '.join(missing)}"
        return
    if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}("):  # a dataclass's default is its signature
        yield f"{name} has no docstring"
    classes = [base for base in value.__mro__ if is_defined_in_athena(base)]
    if not issubclass(value, Exception):
        docstring = "\n".join(f"{base.__doc__}\n{base.__init__.__doc__}" for base in classes)
        missing = find_undocumented_parameters(value, docstring)
        if missing and missing != ["args", "kwargs"]:  # a protocol has no constructor of its own
            yield f"{name} does not document {', '.join(missing)}"
    for member_name in sorted({key for base in classes for key in vars(base) if not key.startswith("_")}):
        member = getattr(value, member_name)
        if inspect.isroutine(member) or isinstance(member, property | cached_property):
            yield from find_gaps(f"{name}.{member_name}", member)


def test_gap_detection_reports_missing_docstrings_and_parameters():
    def add_images(images, other_images, scale=1):
        """Return the sum of `images` and the other images.

        Args:
            scale: A factor.
        """

    assert list(find_gaps("add_images", add_images)) == ["add_images does not document other_images"]
    assert list(find_gaps("identity", lambda images: images)) == ["identity has no docstring"]


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_names_document_every_parameter(module_name):
    module = import_module(module_name)
    gaps = []
    for name in module.__all__:
        value = getattr(module, name, None)
        if inspect.isroutine(value) or inspect.isclass(value):
            gaps += find_gaps(f"{module_name}.{name}", value)
    assert not gaps, "\n".join(gaps)
