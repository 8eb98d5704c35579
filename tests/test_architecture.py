"""The import rules that docs/architecture.md gives."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

PACKAGE = ROOT / "otel_train"
STAGES = ("probe", "interpret", "sources", "aggregate", "incidents", "export", "runlog")
JOINERS = ("runtime", "cli", "demo")


def imports(folder):
    found = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def under(names, *packages):
    return {name for name in names if f"{name}.".startswith(tuple(f"{p}." for p in packages))}


def test_every_folder_has_its_place():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders == {"core", *STAGES, *JOINERS}


def test_core_imports_only_the_standard_library():
    others = imports(PACKAGE / "core")
    others -= under(others, "otel_train.core", *sys.stdlib_module_names)
    assert others == set()


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_core_and_no_other_stage(stage):
    ours = under(imports(PACKAGE / stage), "otel_train")
    assert ours
    assert ours == under(ours, f"otel_train.{stage}", "otel_train.core", "otel_train.version")


@pytest.mark.parametrize("stage", STAGES)
def test_only_the_probe_imports_torch_and_only_the_export_the_sdk(stage):
    imported = imports(PACKAGE / stage)
    assert bool(under(imported, "torch")) == (stage == "probe")
    assert bool(under(imported, "opentelemetry")) == (stage == "export")


@pytest.mark.parametrize("folder", ["hooks", "integrations"])
def test_nothing_imports_a_hook_or_an_integration(folder):
    assert under(imports(PACKAGE), f"otel_train.probe.{folder}") == set()


def test_an_integration_is_given_none_of_our_internals_and_imports_no_library():
    imported = imports(PACKAGE / "probe" / "integrations")
    allowed = ("library", "reporter", "analysis.layout", "analysis.structure")
    ours = [f"otel_train.probe.{name}" for name in allowed]
    ours += ["otel_train.core.patches", "otel_train.core.versions"]
    assert imported == under(imported, "torch", *ours, *sys.stdlib_module_names)


def test_the_probe_swallows_no_exception_of_the_scripts_and_runs_no_code_as_objects_die():
    broad = re.compile(r"\b(Exception|RuntimeError|OSError)\b")
    exempt = {"_watch"}  # it runs on a thread of our own
    faults = []
    for path in (PACKAGE / "probe").rglob("*.py"):
        tree = ast.parse(text := path.read_text())
        faults += re.findall(r"weakref\.(?:Weak\w+|finalize)|def __del__|threading\.Thread\(", text)
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        for node in (n for f in functions if f.name not in exempt for n in ast.walk(f)):
            source = ast.unparse(node) if isinstance(node, ast.ExceptHandler | ast.withitem) else ""
            head, _, body = source.partition("\n")
            is_broad = head.startswith(("except", "contextlib.suppress")) and broad.search(head)
            if is_broad and not re.search(r"pass_on_interruption\(\)|\braise$", body, re.M):
                faults.append(f"{path.name}: {head}")
    assert faults == []


@pytest.mark.parametrize("module", ["otel_train", "otel_train.interpret.interpreter"])
def test_importing_it_imports_neither_torch_nor_the_sdk(module):
    code = f"import sys, {module}; print({{'torch', 'opentelemetry'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"set()\n"
