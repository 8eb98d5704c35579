"""Writes every file that is made from the catalogue. Run `python -m scripts.generate`."""

from __future__ import annotations

import json
from pathlib import Path

from deploy.generator import rules
from deploy.generator.schema import values_schema
from grafana.generator import memory, ranks, run, runs
from scripts import metrics_page, patches_page, versions_page

ROOT = Path(__file__).parents[1]


def files() -> dict[Path, str]:
    texts = {
        metrics_page.PAGE: metrics_page.page(),
        patches_page.PAGE: patches_page.page(),
        versions_page.PAGE: versions_page.page(),
        ROOT / "deploy" / "prometheus" / "rules.yaml": rules.filled(),
        rules.CHART / "files" / "rules.yaml": rules.template(),
        rules.CHART / "values.yaml": rules.chart_values(),
        rules.CHART / "values.schema.json": json.dumps(values_schema(), indent=2) + "\n",
    }
    for module in (runs, run, ranks, memory):
        board, name = module.build(), module.__name__.rpartition(".")[2] + ".json"
        texts[ROOT / "grafana" / name] = json.dumps(board, indent=2) + "\n"
        # A chart can read no file outside its folder.
        texts[rules.CHART / "files" / name] = json.dumps(board, separators=(",", ":")) + "\n"
    return texts


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
