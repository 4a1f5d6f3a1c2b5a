"""Input transformations, each with an exact output and either the true gradient or a BPDA approximation."""

from athena.transforms.base import Transform
from athena.transforms.catalog import names
from athena.transforms.custom import custom
from athena.transforms.specs import (
    TransformLike,
    get,
    get_default_set_name,
    needs_fitting,
    resolve_transform,
    resolve_transform_set,
)

__all__ = [
    "Transform",
    "TransformLike",
    "custom",
    "get",
    "get_default_set_name",
    "names",
    "needs_fitting",
    "resolve_transform",
    "resolve_transform_set",
]
