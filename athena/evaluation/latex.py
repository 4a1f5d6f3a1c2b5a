"""The table of a comparison as LaTeX, in which users' names stay text."""

from collections.abc import Iterable

from athena.core.intervals import ProportionEstimate
from athena.core.threat import Threat
from athena.evaluation import tables

_NORMS = {"linf": r"$\ell_\infty$", "l2": r"$\ell_2$", "l1": r"$\ell_1$", "l0": r"$\ell_0$"}
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*-`'"}  # not an argument of \\, nor part of a ligature
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def format_latex_table(results: tables.ComparedResults, has_intervals: bool) -> str:
    """Return the accuracies of `results` in percent as a booktabs `tabular`, with intervals if `has_intervals`."""
    columns = tables.collect_columns(results)
    lines = [rf"\begin{{tabular}}{{l{'c' * len(columns)}}}", r"\toprule"]
    group_cells = [""] * 2
    rules = []
    for threat in next(iter(results.values())):
        positions = [position for position, column in enumerate(columns, 2) if column.threat == threat]
        group_cells.append(rf"\multicolumn{{{len(positions)}}}{{c}}{{{_format_threat(threat)}}}")
        rules.append(rf"\cmidrule(lr){{{positions[0]}-{positions[-1]}}}")
    header = ["Model", *(_escape_text(column.label) for column in columns)]
    lines += [_join_cells(group_cells), " ".join(rules), _join_cells(header), r"\midrule"]
    for name in results:
        cells = [_format_cell(column.cells[name], has_intervals) for column in columns]
        lines.append(_join_cells([_escape_text(name), *cells]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _escape_text(text: str) -> str:
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return printable_text.translate(_ESCAPES)


def _format_threat(threat: Threat) -> str:
    return f"{_NORMS.get(threat.norm, threat.norm)} {_escape_text(threat.eps_text)}"


def _format_cell(cell: ProportionEstimate | str, has_interval: bool) -> str:
    if isinstance(cell, str):
        return "--" if cell == tables.NOT_MEASURED else cell
    interval = rf" {{\scriptsize [{100 * cell.low:.1f}, {100 * cell.high:.1f}]}}" if has_interval else ""
    return f"{100 * cell.value:.1f}{interval}"


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"
