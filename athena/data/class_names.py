"""The rule for class identity: which class of a model each class of a dataset is."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from athena.core.errors import AthenaError, format_list
from athena.data.imagenet import build_wordnet_aliases

_UNMATCHED = -1


def build_numbered_classes(class_count: int) -> list[str]:
    """Return "0", "1" and so on, as the names of `class_count` unnamed classes."""
    return [str(index) for index in range(class_count)]


def are_numbers(names: Iterable[str]) -> bool:
    """Return whether all `names` are non-negative integers."""
    return all(name.isdecimal() and len(name) < 20 for name in names)


def normalize_class_name(name: object) -> str:
    """Return `name` as composed Unicode, since macOS stores file names decomposed.

    Raises:
        AthenaError: If `name` is a file name that is not valid UTF-8.
    """
    text = str(name)
    if re.search("[\ud800-\udfff]", text):
        raise AthenaError(f"The class name {text!a} is not valid UTF-8. Rename it.")
    return unicodedata.normalize("NFC", text)


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sort `names` numerically if all are numbers, and otherwise by code point, on every operating system."""
    sorted_names = sorted(names)
    return sorted(sorted_names, key=int) if are_numbers(sorted_names) else sorted_names


def encode_class_names(names: Sequence[str], classes: Sequence[str] | None = None) -> tuple[list[int], list[str]]:
    """Return the index of each of `names` in `classes`, and `classes`, by default the sorted distinct names.

    Raises:
        AthenaError: If a name is not in `classes`.
    """
    classes = sort_class_names(set(names)) if classes is None else list(classes)
    indices = {name: index for index, name in enumerate(classes)}
    unknown_names = sorted(set(names) - indices.keys())
    if unknown_names:
        raise AthenaError(f"The labels {format_list(unknown_names)} are not among the classes {format_list(classes)}.")
    return [indices[name] for name in names], classes


def match_class_names(
    data_classes: Sequence[str],
    used_labels: Sequence[int],
    model_classes: Sequence[str],
    aliases: Mapping[str, int] | None = None,
) -> list[int]:
    """Match a dataset's classes to a model's by name.

    A name matches the same name, an alias, or the only name that differs from it just in case, separators, leading
    zeros or trailing synonyms. Numbers are output indices if the model has no numeric name. Where the model's names
    are only its indices and the class counts agree, classes named otherwise, or 1 to K, are matched in their order.

    Args:
        data_classes: The dataset's class names by label.
        used_labels: The labels that have images. Only these must match.
        model_classes: The model's class names by output index.
        aliases: Further names of the outputs. The WordNet ids of an ImageNet-1k model are known without it.

    Returns:
        The output index of each of `data_classes`, or -1 for an unused class that has none.

    Raises:
        AthenaError: If a used class matches no output, or two match the same one.
    """
    class_count = len(model_classes)
    exact_names = {normalize_class_name(name): index for index, name in enumerate(model_classes)}
    exact_names = {**build_wordnet_aliases(model_classes), **(aliases or {}), **exact_names}
    loose_names = _index_loose_names(model_classes)
    if are_numbers(data_classes) and not any(name.isdecimal() for name in model_classes):
        loose_names = {name: index for index, name in enumerate(build_numbered_classes(class_count))}
    indices = [exact_names.get(name, loose_names.get(_simplify_name(name), _UNMATCHED)) for name in data_classes]
    if len(data_classes) == class_count and list(model_classes) == build_numbered_classes(class_count):
        is_numbered_from_one = indices == [*range(1, class_count), _UNMATCHED] and are_numbers(data_classes)
        if is_numbered_from_one or set(indices) == {_UNMATCHED}:
            return list(range(class_count))
    unmatched_names = [data_classes[label] for label in used_labels if indices[label] == _UNMATCHED]
    if unmatched_names:
        raise AthenaError(
            f"The model has no class named {format_list(unmatched_names)}. Its {class_count} classes are "
            f"{format_list(model_classes)}. Rename the data's classes, or give the model's (--classes, or classes=)."
        )
    labels_by_index: dict[int, int] = {}
    for label in used_labels:
        other_label = labels_by_index.setdefault(indices[label], label)
        if other_label != label:
            raise AthenaError(
                f"The classes {data_classes[other_label]!r} and {data_classes[label]!r} both match the model's class "
                f"{model_classes[indices[label]]!r}. Merge or rename them."
            )
    return indices


def _index_loose_names(model_classes: Sequence[str]) -> dict[str, int]:
    """Return the output index of each simplified name or first synonym ("tench, Tinca tinca") that is unambiguous."""
    spellings = [{_simplify_name(name), _simplify_name(name.split(", ")[0])} for name in model_classes]
    counts = Counter(spelling for class_spellings in spellings for spelling in class_spellings)
    return {
        spelling: index
        for index, class_spellings in enumerate(spellings)
        for spelling in class_spellings
        if counts[spelling] == 1
    }


def _simplify_name(name: str) -> str:
    if are_numbers([name]):
        return str(int(name))
    return " ".join(normalize_class_name(name).casefold().replace("_", " ").split())
