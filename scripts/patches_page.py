"""The table of patches in docs/architecture.md."""

from pathlib import Path

from otel_train.core.patches import Patch, Wrap
from otel_train.runtime.patches import all_patches

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
MARKER = "<!-- Written from otel_train/runtime/patches.py by scripts/generate.py. -->\n"


def name_of(wrap: Wrap) -> str:
    # Which collectives there are depends on the version of torch.
    for prefix in (
        "ProcessGroup.",
        "Backend.",
        "ops._c10d_functional",
        "ops._dtensor.",
        "ops.symm_mem.",
    ):
        if wrap.path.startswith(prefix):
            return f"{prefix}*"
    return wrap.path if wrap.path[0].isupper() else f"{wrap.module}.{wrap.path}"


def row(patch: Patch) -> str:
    wrapped = ", ".join(f"`{name}`" for name in dict.fromkeys(map(name_of, patch.wraps)))
    changes = "; ".join(filter(None, [wrapped, patch.also]))
    return f"| `{patch.name}` | {changes} | {patch.gives} |\n"


def page() -> str:
    text = PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER
    text += "\n| Name | What it wraps or changes | Without it there is no |\n|---|---|---|\n"
    return text + "".join(map(row, all_patches()))
