"""A release of a library that lacks a name costs the one signal, and one message."""

import importlib
import re
import sys
from importlib import metadata

import pytest

import otel_train
from otel_train.cli import main
from otel_train.core.patches import Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe import library
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, saver, trainer_loop
from otel_train.runtime import patches
from tests.support.models import Gpt, clean, ids, loss_of, sgd

LOOP = """
class Loop:
    done, target = 40, 50
    def fit(self, work): work()
    def save(self): pass
    def clip(self): return 3.0
    def get_loss(self): pass
"""


def after_clip(report, _, norm):
    report.gradient_norm(norm)


TOY = Library(
    Patch(
        "toy",
        "anything under toy",
        (
            saver("toy.loop", "Loop.save"),
            trainer_loop("toy.loop", "Loop.fit"),
            Wrap("toy.loop", "Loop.clip", after=after_clip, gives="gradient norm under toy"),
            *(
                Wrap("toy.loop", name, optional=True, gives="loss under toy", withholds=("loss",))
                for name in ("Loop.get_loss", "Loop.older_get_loss")
            ),
            Wrap("toy.extras.logs", "log", gives="metrics from toy"),
        ),
        Reporter,
        withholds=("loss",),
    ),
    Versions("toy", "1.9", "1.10"),
    trainers=(Trainer("toy.loop", "fit", lambda loop: loop.done, lambda loop: loop.target),),
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a release of a trainer, of which `TOY` is the integration."""

    def release(version="1.10.3", renamed=None, has_logs=True):
        (tmp_path / "toy/extras").mkdir(parents=True)
        (tmp_path / "toy/__init__.py").touch()
        (tmp_path / "toy/loop.py").write_text(LOOP.replace(renamed or "\0", "renamed"))
        if has_logs:
            (tmp_path / "toy/extras/logs.py").write_text("def log(): pass")
        (info := tmp_path / f"toy-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: toy\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    library.libraries().append(TOY)
    patches.probe_patches.cache_clear()
    yield release
    library.libraries().remove(TOY)
    for cached in (patches.probe_patches, library.declared, library.declared_names):
        cached.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def losses_in(text):
    return re.findall(r"No ([^:.]+): this version of", text)


def fit(**options):
    """Gives the figures of two steps."""
    loop, model, seen = importlib.import_module("toy.loop").Loop(), Gpt(), {}

    def work():
        for _ in range(2):
            loss_of(model(ids())).backward()
            getattr(loop, "clip", str)()
            sgd(model).step()
            getattr(loop, "save", str)()
        seen.update(vars(clean(run)))

    with otel_train.instrument(model, **options) as run:
        (getattr(loop, "fit", None) or loop.renamed)(work)
    return {
        "step": seen["global_step"] == 42,
        "target": seen["target_steps"] == 50,
        "loss": seen["loss"] is not None,
        "norm": seen["grad_norm"] == 3,
        "checkpoint": "checkpoint" in seen["phase_seconds"],
    }


@pytest.mark.parametrize(
    ("renamed", "lost", "message"),
    [
        (None, [], None),
        ("save", ["checkpoint"], "full count of checkpoint time under toy"),
        ("clip", ["norm"], "gradient norm under toy"),
        ("get_loss", ["loss"], "loss under toy"),
        ("fit", ["step", "target"], "resumed step, target step or early end from toy"),
        ("done", ["step"], "resumed step from the trainer"),
        ("target", ["target"], "target step"),
    ],
)
def test_a_missing_name_costs_its_own_signal_and_one_message(
    install, capfd, renamed, lost, message
):
    install("2.0.0rc1", renamed)
    assert [name for name, is_there in fit().items() if not is_there] == lost
    said = capfd.readouterr().err
    assert losses_in(said) == ([message] if message else [])
    assert said.count("use a release of toy 1.9 to 1.10") == bool(message)


@pytest.mark.parametrize(("name", "given"), [("done", "start_step"), ("target", "total_steps")])
def test_what_the_script_has_given_is_not_missed(install, capfd, name, given):
    install("2.0", name)
    assert all(fit(**{given: {"done": 40, "target": 50}[name]}).values())
    assert losses_in(capfd.readouterr().err) == []


@pytest.mark.parametrize(("version", "said"), [("1.11", ["metrics from toy"]), ("1.9", [])])
def test_a_module_that_has_gone_is_missed_in_a_newer_release(install, capfd, version, said):
    install(version, has_logs=False)
    assert all(fit().values())
    assert losses_in(capfd.readouterr().err) == said


@pytest.mark.parametrize(
    ("release", "status", "words"),
    [
        (("1.10.3",), "ok", "toy 1.10.3"),
        (("1.11",), "note", "toy 1.11: otel-train supports 1.9 to 1.10. It has every function"),
        (("2.0", "clip"), "note", "No gradient norm under toy: this version of toy.loop has no"),
        (("2.0", None, False), "note", "No metrics from toy"),
        (("1.2", "save"), "note", "Upgrade toy to 1.9 or later."),
        (("2.0", "def"), "note", "could not be checked (SyntaxError"),
    ],
)
def test_doctor_checks_the_release_and_its_names(install, node, capsys, release, status, words):
    install(*release)
    assert main(["doctor"]) == 0
    rows = re.split(r"\n(?=\S)", capsys.readouterr().out)
    [row] = [" ".join(row.split()) for row in rows if re.search(r"\btoy \d", row)]
    assert row.startswith(f"{status} libraries") and words in row


def test_every_integration_declares_its_releases_under_a_name_that_pip_knows():
    assert all(each.versions for each in library.libraries())
    holders, checked = metadata.packages_distributions(), 0
    for patch in library.library_patches():
        if names := holders.get(patch.wraps[0].module.partition(".")[0]):
            assert set(patch.versions.installed().values()) == set(map(metadata.version, names))
            checked += 1
    assert checked > 5


def test_each_wrap_of_a_library_says_what_it_alone_gives():
    several = [patch for patch in library.library_patches() if len(patch.wraps) > 1]
    needed = [wrap for patch in several for wrap in patch.wraps if not wrap.optional]
    assert [wrap.path for wrap in needed if not wrap.gives] == []
