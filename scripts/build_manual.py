"""Build the manual into build/site. A broken link or anchor fails the build.

The pages keep their paths in the repository, so the same relative links work in both. The navigation follows the
headings and links of docs/index.md, and the reference is generated from the docstrings and the command help.
"""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click

import athena
from athena.cli import main as athena_command

ROOT = Path(__file__).parent.parent
SOURCE_DIRECTORY = ROOT / "build/manual"
SOURCE_PATTERNS = ("README.md", "CHANGELOG.md", "docs/**/*.*", "zoo/*.*", "transforms/*.*")
SUBPACKAGES = ("attacks", "audits", "transforms", "report", "serve")
# Classes that public functions return, and that users don't import.
RESULT_TYPES = (
    "ensemble.guarantees.Certificate",
    "evaluation.comparison.Comparison",
    "selection.member_diversity.Diversity",
    "audits.model_extraction.oracle.ExtractedModel",
    "hardening.results.HardenedModel",
    "hardening.results.HardeningSummary",
    "core.intervals.ProportionEstimate",
    "evaluation.robustness_curve.RobustnessCurve",
    "selection.subsets.Selection",
    "privacy.pate.Student",
    "evaluation.studies.Study",
    "wrapping.defense.WrappedDefense",
)


def copy_pages() -> None:
    """Copy the pages, and the images and recipes that they link to, into an empty `SOURCE_DIRECTORY`."""
    shutil.rmtree(SOURCE_DIRECTORY, ignore_errors=True)
    for pattern in SOURCE_PATTERNS:
        for path in ROOT.glob(pattern):
            destination = SOURCE_DIRECTORY / path.relative_to(ROOT)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)


def format_command_help(context: click.Context) -> str:
    """Return a Markdown section with the help of the command of `context`, and one for each of its subcommands."""
    command = context.command
    sections = [f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"]
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            sections.append(format_command_help(click.Context(command.get_command(context, name), context, name)))
    return "\n".join(sections)


def write_reference() -> list[str]:
    """Write the reference pages, and return their paths relative to `SOURCE_DIRECTORY`."""
    context = click.Context(athena_command, info_name="athena", terminal_width=100, **athena_command.context_settings)
    top_level_names = sorted(set(athena.__all__) - set(SUBPACKAGES), key=str.lower)
    short_heading = "    options: {show_root_full_path: false, inherited_members: false}"
    text_by_name = {
        "commands": f"# Commands\n\n{format_command_help(context)}",
        "athena": "# athena\n\n" + "".join(f"::: athena.{name}\n\n" for name in top_level_names),
        "results": "# Result types\n\n" + "".join(f"::: athena.{name}\n{short_heading}\n\n" for name in RESULT_TYPES),
    }
    for name in SUBPACKAGES:
        options = "    options: {show_root_heading: false, show_root_toc_entry: false, filters: public}"
        text_by_name[name] = f"# athena.{name}\n\n::: athena.{name}\n{options}\n"
    (SOURCE_DIRECTORY / "reference").mkdir()
    for name, text in text_by_name.items():
        (SOURCE_DIRECTORY / f"reference/{name}.md").write_text(text, encoding="utf-8")
    return [f"reference/{name}.md" for name in text_by_name]


def build_navigation(reference_pages: list[str]) -> list[dict[str, object]]:
    """Return a section for each heading of the index. Pages that the index omits are listed under "Other pages"."""
    index = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    pages_by_section = {}
    for title, body in re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", index, re.MULTILINE):
        paths = [(SOURCE_DIRECTORY / "docs" / link).resolve() for link in re.findall(r"\]\(([^)#]+\.md)\)", body)]
        pages_by_section[title] = [path.relative_to(SOURCE_DIRECTORY.resolve()).as_posix() for path in paths]
    pages_by_section["Reference"] += reference_pages
    all_pages = {path.relative_to(SOURCE_DIRECTORY).as_posix() for path in SOURCE_DIRECTORY.rglob("*.md")}
    unlisted_pages = sorted(all_pages.difference(["README.md", "docs/index.md"], *pages_by_section.values()))
    pages_by_section["Result cards"] = [page for page in unlisted_pages if page.startswith("zoo/")]
    pages_by_section["Other pages"] = [page for page in unlisted_pages if not page.startswith("zoo/")]
    sections = [{title: pages} for title, pages in pages_by_section.items() if pages]
    return [{"Overview": "README.md"}, {"Contents": "docs/index.md"}, *sections]


def main() -> None:
    copy_pages()
    configuration = tomllib.loads((ROOT / "scripts/manual.toml").read_text(encoding="utf-8"))
    configuration |= {"docs_dir": SOURCE_DIRECTORY.name, "site_dir": "site", "nav": build_navigation(write_reference())}
    configuration_path = ROOT / "build/zensical.yml"
    configuration_path.write_text(json.dumps(configuration), encoding="utf-8")  # JSON is a subset of YAML
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict", "--config-file", configuration_path]
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
