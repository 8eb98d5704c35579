import ast
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# What each stage must not import: data flows from capture to aggregate to export.
FORBIDDEN = {
    "hardware": (
        "torch",
        "opentelemetry",
        "otel_train.capture",
        "otel_train.aggregate",
        "otel_train.export",
    ),
    "capture": ("opentelemetry", "otel_train.aggregate", "otel_train.export", "otel_train.run"),
    "aggregate": ("torch", "opentelemetry", "otel_train.capture", "otel_train.export"),
    "export": ("torch", "otel_train.capture", "otel_train.aggregate", "otel_train.run"),
    "runlog": ("torch", "otel_train.capture", "otel_train.run", "otel_train.cli"),
}


@pytest.mark.parametrize("stage", FORBIDDEN)
def test_a_stage_imports_no_later_one(stage):
    imported = set()
    for path in (ROOT / "otel_train" / stage).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert imported
    prefixes = tuple(f"{name}." for name in FORBIDDEN[stage])
    assert not [name for name in imported if f"{name}.".startswith(prefixes)]


def test_importing_the_package_imports_neither_torch_nor_the_sdk():
    code = "import sys, otel_train; print({'torch', 'opentelemetry'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"set()\n"
