"""The package as a user gets it, away from this checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from otel_train.cli import files
from tests.support.processes import ROOT, program


def number(text):
    """As the demo prints it: 1,234 or 5.6G or 7.8%."""
    unit = {"%": 0.01, "M": 1e6, "G": 1e9, "T": 1e12}.get(text[-1], 1)
    return float(re.sub(r"[^\d.]", "", text)) * unit


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed(node, tmp_path, source):
    project, environment = tmp_path / "project", tmp_path / "environment"
    for name in ("otel_train", "deploy", "grafana"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("node_modules"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        node.python("-m", "build", "--wheel", "--no-isolation", project).finish()
        (target,) = (project / "dist").glob("*.whl")
    else:
        git = [program("git"), "-C", project, "-c", "user.name=test", "-c", "user.email=t@test"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        target = f"git+file://{project}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    # The dependencies are borrowed. Their .pth files are not, so this checkout stays out of reach.
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    borrowed = [*site.getsitepackages(), *(p for p in sys.path if p.endswith("-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    python, outside = environment / "bin" / "python", {"cwd": os.sep, "PYTHONPATH": None}
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    node.start(python, "-m", "pip", "install", *options, target, **outside).finish()
    shutil.rmtree(project)

    demo = node.start(environment / "bin" / "otel-train", "demo", "--steps=20", **outside).finish()

    node.start(environment / "bin" / "otel-train", "files", tmp_path / "out", **outside).finish()
    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert sorted(path.relative_to(tmp_path / "out") for path in written) == files.shipped()
    assert not {"deploy", "grafana"} & {path.name for path in packages.iterdir()}

    where = node.start(python, "-c", "import otel_train; print(otel_train.__file__)", **outside)
    assert where.finish().out.startswith(str(environment))
    assert (packages / "otel_train" / "py.typed").exists()
    assert f"Endpoint: http://localhost:{node.port}/metrics" in demo.out
    assert "passes that as peak_flops" in demo.out
    step, loss, rate, flops, mfu, tokens = demo.out.split("\n\nDone")[0].splitlines()[-1].split()
    assert (step, tokens) == ("20/20", "20,480")  # 2 ranks x 20 steps x 8 rows x 64 bytes
    # It has learned, but not the text by heart. A guess among 256 bytes scores 5.55.
    assert 1.5 < float(loss) < 4.5
    # Four layers of 12 x 128 x 128 weights, a head of 128 x 256, and attention over rows of 64.
    per_token = 6 * (4 * 12 * 128**2 + 128 * 256) + 12 * 4 * 128 * 64
    assert number(flops) == pytest.approx(number(rate) * per_token, rel=0.01)
    peak = number(re.search(r"matrices at (.*?)FLOP/s", demo.out)[1])
    assert number(mfu) == pytest.approx(number(flops) / 2 / peak, rel=0.011, abs=0.002)
