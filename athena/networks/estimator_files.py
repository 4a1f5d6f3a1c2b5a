"""scikit-learn classifiers as bytes. skops, unlike pickle, runs no code when it loads them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from athena.core.errors import AthenaError, format_list, import_optional_dependency

# skops leaves these to its caller. The two kinds of tree hold raw indices, which `_check_trees` bounds.
_TRUSTED_TYPES = [
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
]


def dump_estimator(estimator: Any) -> bytes:
    """Return `estimator` in the skops format."""
    return import_optional_dependency("skops.io", "classical").dumps(estimator)


def load_estimator(content: bytes) -> Any:
    """Return the estimator in `content`, or raise `AthenaError` if it is damaged or holds untrusted types."""
    skops = import_optional_dependency("skops.io", "classical")
    try:
        untrusted_types = set(skops.get_untrusted_types(data=content)).difference(_TRUSTED_TYPES)
        estimator = None if untrusted_types else skops.loads(content, trusted=_TRUSTED_TYPES)
    except Exception as error:  # zipfile, json and skops share no narrower base class
        raise AthenaError(f"The stored scikit-learn classifier can't be read: {error}") from error
    if untrusted_types:
        type_names = format_list(sorted(untrusted_types))
        raise AthenaError(f"This classifier can't be stored safely, since it holds {type_names}.")
    _check_trees(estimator)
    return estimator


def _check_trees(estimator: Any) -> None:
    """scikit-learn follows a tree's indices unchecked, so a damaged one could read any memory."""
    for component, feature_count in _iterate_components(estimator, 0, set()):
        if type(component).__name__ == "Tree":
            is_split = component.children_left != -1
            columns = [component.children_left, component.children_right, component.feature]
        elif type(component).__name__ == "TreePredictor":
            is_split = component.nodes["is_leaf"] == 0
            columns = [component.nodes[name] for name in ("left", "right", "feature_idx")]
        else:
            continue
        *children, features = (column[is_split] for column in columns)
        has_valid_children = all(
            ((child > is_split.nonzero()[0]) & (child < len(is_split))).all() for child in children
        )
        if not (len(is_split) and has_valid_children and ((features >= 0) & (features < feature_count)).all()):
            raise AthenaError("The stored scikit-learn classifier holds a damaged tree.")


def _iterate_components(item: Any, feature_count: int, visited_ids: set[int]) -> Iterator[tuple[Any, int]]:
    """Yield every object inside `item`, with the number of features that its nearest enclosing estimator takes."""
    if id(item) in visited_ids:
        return
    visited_ids.add(id(item))
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    feature_count = fields.get("n_features_in_", feature_count)
    yield item, feature_count
    children: Iterable[Any] = item if isinstance(item, list | tuple) else fields.values()
    if isinstance(item, np.ndarray) and item.dtype == object:
        children = item.flat
    for child in children:
        yield from _iterate_components(child, feature_count, visited_ids)
