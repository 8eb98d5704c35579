"""The import rules that docs/architecture.md gives."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

PACKAGE = ROOT / "otel_train"
STAGES = ("probe", "interpret", "sources", "aggregate", "incidents", "export", "runlog")
JOINERS = ("runtime", "cli", "demo")
PYTHONS_OWN = {"_asdict", "_fields", "_getframe", "_replace"}


def imports_in(text):
    found = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, ast.unparse(node)
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def imports(folder):
    return {name for path in folder.rglob("*.py") for name in imports_in(path.read_text())}


def under(names, *packages):
    return {name for name in names if f"{name}.".startswith(tuple(f"{p}." for p in packages))}


def sources():
    """The text of each of our modules, by its name."""
    paths = {path.relative_to(ROOT).with_suffix(""): path for path in PACKAGE.rglob("*.py")}
    return {
        ".".join(name.parts).removesuffix(".__init__"): path.read_text()
        for name, path in paths.items()
    }


def import_cycle(modules):
    """Some modules that import each other, be it inside a function or under TYPE_CHECKING."""
    graph = {}
    for name, text in modules.items():
        found = (each if each in modules else each.rpartition(".")[0] for each in imports_in(text))
        graph[name] = set(found) & modules.keys()
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def private_names(text):
    """The private attributes of other objects that it uses, imports or spells out as a string."""
    tree = ast.parse(text)
    nodes = list(ast.walk(tree))
    # Only the pieces of an f-string, and the names of its own slots, are no names of others'.
    holders = [n for n in nodes if isinstance(n, ast.JoinedStr)]
    holders += [n for n in nodes if isinstance(n, ast.Assign) and "__slots__" in ast.unparse(n)]
    exempt = {part for holder in holders for part in ast.walk(holder)}
    paths = list(imports_in(text))
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            paths.append(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in exempt:
            paths += re.findall(r"^[\w.]+$", node.value)
    names = {name for path in paths for name in path.split(".")}
    return {name for name in names if re.match(r"_[A-Za-z]", name)} - PYTHONS_OWN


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


def test_no_modules_import_each_other():
    assert import_cycle(sources()) is None


@pytest.mark.parametrize(
    "way_back",
    [
        "import p.a",
        "from p import a",
        "if TYPE_CHECKING:\n    from p.a import A",
        "def late():\n    from p.a import A",
    ],
)
def test_a_cycle_is_found_wherever_it_hides(way_back):
    modules = {"p": "", "p.a": "from p.b import B", "p.b": "from p import c", "p.c": "import os"}
    assert import_cycle(modules) is None
    assert import_cycle(modules | {"p.c": way_back}) == {"p.a", "p.b", "p.c"}


def test_torchs_private_names_are_only_in_compat_and_the_patches():
    modules = sources()
    allowed = [f"otel_train.probe.{folder}" for folder in ("compat", "hooks", "integrations")]
    # Outside the probe, our classes use each other's private names.
    joiners = under(modules, *(f"otel_train.{folder}" for folder in JOINERS), "otel_train.run")
    ours = {n for name in joiners for n in re.findall(r"(?:self\.|def )(_\w+)", modules[name])}
    found = {}
    for name in modules.keys() - under(modules, *allowed):
        if name.startswith("otel_train.probe"):
            found[name] = private_names(modules[name])
        elif under(imports_in(modules[name]), "torch"):
            found[name] = private_names(modules[name]) - ours
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "use",
    [
        "import torch._dynamo",
        "from torch import _dynamo",
        "torch._dynamo.reset()",
        "self.module._dynamo",
        "getattr(module, '_dynamo', None)",
        "sys.modules['torch._dynamo.config']",
    ],
)
def test_a_private_name_is_found_however_it_is_used(use):
    assert private_names(f"self._own = sys._getframe().__class__\n{use}") == {"_dynamo"}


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
