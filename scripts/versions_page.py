"""The table of libraries' releases in docs/supported.md."""

from pathlib import Path

from otel_train.core.versions import Versions
from otel_train.probe.library import declared

PAGE = Path(__file__).parents[1] / "docs" / "supported.md"
MARKER = "<!-- Written from otel_train/probe/integrations by scripts/generate.py. -->\n"


def row(versions: Versions) -> str:
    return f"| {', '.join((versions.package, *versions.aliases))} | {versions.span} |\n"


def page() -> str:
    text = PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER
    return text + "\n| Package | Releases |\n|---|---|\n" + "".join(map(row, declared("versions")))
