"""The docs' links lead somewhere, and they name every flag."""

import re
from pathlib import Path

import pytest
import typer
from helpers import REPOSITORY

from rapf.cli.commands import app

MANUAL = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
PAGES = [*MANUAL, REPOSITORY / "CHANGELOG.md", REPOSITORY / "benchmarks" / "README.md"]


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_relative_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_command_and_flag_is_in_the_manual():
    text = "\n".join(page.read_text("utf-8") for page in MANUAL)
    root = typer.main.get_command(app)
    assert not [name for name in root.commands if f"rapf {name}" not in text]
    options = [option for command in [root, *root.commands.values()] for option in command.params]
    flags = {name for option in options for name in option.opts + option.secondary_opts if name.startswith("--")}
    assert "--no-prune" in flags
    assert not flags - set(re.findall(r"--[a-z][a-z-]*", text))
