"""athena evaluate"""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from athena.cli import attack_options, options
from athena.cli.output import CommandResult, print_study, record_model_source, run_and_publish
from athena.core.errors import AthenaError

if TYPE_CHECKING:
    from torch import nn

    from athena.evaluation import EvaluationResult, Study

GATE_FAILED = 3


@click.command()
@options.add_model_options
@options.add_attack_data_options
@options.add_undefended_option
@click.option(
    "--eps",
    "budgets",
    required=True,
    multiple=True,
    help="The budget, such as 0.1 or 8/255. Repeat it for more budgets; the first is the headline.",
)
@attack_options.add_goal_options
@attack_options.add_effort_option
@click.option("--strategy", "strategies", multiple=True, help="Only these; the first is the headline.  [default: all]")
@click.option(
    "--out",
    "output_directory",
    type=Path,
    help="A directory for evaluation.json, report.html and adversarial.npz. A run resumes there.",
)
@click.option("--full/--brief", default=None, help="Add all threat models, curves and examples.  [default: with --out]")
@click.option("--png", is_flag=True, help="With --out, also save PNG files, and score those.")
@click.option(
    "--fail-under",
    type=click.FloatRange(0, 1),
    help="Exit with 3 if the robust accuracy at any budget is below this, or inconclusive.",
)
@options.add_ray_option
@options.add_json_option
def evaluate(
    budgets: tuple[str, ...],
    strategies: tuple[str, ...],
    output_directory: Path | None,
    full: bool | None,
    png: bool,
    fail_under: float | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Measure a model's robust accuracy.

    MODEL is a saved zoo, a timm, torchvision or Hugging Face name, an .onnx or .pt2 file, or MODULE:NAME of a module,
    factory, estimator or function.
    """
    from athena.cli.loading import open_model
    from athena.core.threat import Threat
    from athena.evaluation import study
    from athena.evaluation.saving import require_png_compatible
    from athena.evaluation.state_store import STATE_DIRECTORY

    threat, *_ = [Threat(arguments["norm"], eps) for eps in budgets]
    if png and output_directory is None:
        raise AthenaError("--png needs --out.")
    opened = open_model(arguments)
    model = opened.get_variant(strategies[0] if strategies else None)
    data = opened.load_test_data(*(arguments[name] for name in ("data", "split", "images", "seed")))
    settings = attack_options.read_goal(arguments, data) | {name: arguments[name] for name in ("effort", "seed", "ray")}
    if png:
        require_png_compatible(data)
    if output_directory:
        attack_options.warn_of_private_images(opened.model, output_directory)
    results: dict[Threat, EvaluationResult] = {}

    def compute_result(staging_directory: Path | None) -> CommandResult:
        finished_study = study(
            model,
            data,
            threat,
            budgets=budgets,
            undefended=opened.undefended,
            strategies=strategies or None,
            full=output_directory is not None if full is None else full,
            state_directory=output_directory and output_directory.expanduser() / STATE_DIRECTORY,
            **settings,
        )
        results.update(finished_study.by_budget)
        record_model_source(finished_study.verdict.record, arguments["source"])
        result = build_study_result(finished_study)
        return _add_png_files(result, finished_study, model, settings) if png else result

    run_and_publish(compute_result, output_directory, as_json)
    if fail_under is not None:
        _apply_gate(results.values(), fail_under)


def build_study_result(study: "Study") -> CommandResult:
    """Return `study` for `run_and_publish`, with its adversarial images as adversarial.npz."""
    from athena.core.files import write_atomically
    from athena.evaluation.saving import encode_npz

    def write_files(directory: Path) -> None:
        write_atomically(directory / "adversarial.npz", encode_npz(study.verdict.adversarial, study.data))

    content = study.to_json()
    return CommandResult(content, lambda: print_study(study, content), write_files)


def _add_png_files(
    result: CommandResult, study: "Study", model: "nn.Module", settings: dict[str, Any]
) -> CommandResult:
    """Return `result`, which then also writes PNG files and scores them under the goal and seed in `settings`."""
    from athena.attacks.attacked_model import use_attack_settings
    from athena.evaluation.context import build_context
    from athena.evaluation.saving import save_png_images

    def write_files(directory: Path) -> None:
        result.write_files(directory)
        threat = study.verdict.threat
        saved = save_png_images(directory / "pictures", model, study.verdict.adversarial, study.data, threat)
        with use_attack_settings():
            context = build_context(model, study.data, threat, settings["seed"], target=settings["target"])
            result.content["png_accuracy"] = asdict(context.estimate_accuracy(saved.adversarial, "result"))

    return replace(result, write_files=write_files)


def _apply_gate(results: "Iterable[EvaluationResult]", min_accuracy: float) -> None:
    for result in results:
        accuracy = result.robust_accuracy
        if accuracy is None or accuracy < min_accuracy:
            outcome = "is inconclusive" if accuracy is None else f"is {accuracy:.1%}"
            click.echo(
                f"Robust accuracy at {result.threat} {outcome}, and --fail-under requires {min_accuracy:.1%}.", err=True
            )
            raise SystemExit(GATE_FAILED)
