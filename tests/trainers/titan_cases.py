"""Describes jobs of torchtitan's, gives them their data, and runs them."""

import json
import random
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import tokenizers

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Case:
    family: str = "llama3"
    recipe: str = "llama3_debugmodel"
    options: dict = field(default_factory=dict)  # for the recipe
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    schedule: str = "1F1B"
    layers: int | None = 2  # the first few of the model's, or None for all
    steps: int = 3
    rows: int = 2
    length: int = 32
    # So long that each row is one document, as torchtitan's own count of FLOPs takes it to be.
    words_in_a_document: int = 20_000
    # The backend for the functions that torchtitan compiles by default. None is far quicker.
    compiler: str | None = None
    graphs: bool = True  # on the stand-in, if the recipe has them
    text_only: bool = False  # for a family whose recipe also reads images
    unknown_kernel: bool = False  # in place of the fused attention
    validates: bool = False
    checkpoints: str | None = None  # torchtitan's async_mode
    outputs: str = "outputs"
    data_seconds: float = 0
    slow_rank: int | None = None  # the one whose data is slow, if not all
    save_seconds: float = 0

    @property
    def ranks(self):
        return self.dp * self.tp * self.pp * self.cp

    @property
    def microbatches(self):
        return 1 if self.pp == 1 else 2 * self.pp

    def __str__(self):
        return json.dumps(asdict(self))


class Rank(NamedTuple):
    folder: Path
    own: dict  # torchtitan's figures
    now: dict  # our last snapshot
    output: str

    def logged(self, name):
        return [metrics[name] for metrics in self.own["logged"] if name in metrics]


def write_assets(folder, words_in_a_document):
    """A made-up vocabulary and text, where torchtitan's debug recipes look for theirs."""
    words, draw = [f"w{number}" for number in range(200)], random.Random(0)
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    assets = Path(folder, "tests", "assets")
    for name in ("tokenizer", "c4_test"):
        (assets / name).mkdir(parents=True)
    tokenizer.save(str(assets / "tokenizer" / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(special))
    count = 160_000 // words_in_a_document
    texts = (" ".join(draw.choices(words, k=words_in_a_document)) for _ in range(count))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    (assets / "c4_test" / "data.json").write_text("".join(lines))


def run_cases(
    node,
    cases,
    *,
    on_cpu,
    guide=None,
    script="titan_job.py",
    python=sys.executable,
    exporter="none",
):
    """Gives each case's ranks, by its name. With no `guide`, they run under `otel-train run`."""
    plan = {"imports": ["tests.trainers.titan_rig", "torchtitan.train"], "jobs": []}
    for name, case in cases.items():
        write_assets(folder := node.directory / name, case.words_in_a_document)
        own = {"GUIDE": guide or "", "OTEL_TRAIN_LOG_DIR": str(folder / "logs")}
        job = {"script": str(HERE / script), "arguments": [str(case)], "ranks": case.ranks}
        plan["jobs"].append(job | {"variables": own, "folder": str(folder)})
    (path := node.directory / "plan.json").write_text(json.dumps(plan))
    variables = {"HF_HOME": node.directory, "OTEL_METRICS_EXPORTER": exporter}
    if on_cpu:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "LD_PRELOAD": None, "LD_LIBRARY_PATH": None}
    else:
        variables |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    launcher = [] if guide else ["-m", "otel_train", "run"]
    node.start(python, *launcher, HERE / "forked.py", path, **variables).finish(seconds=1100)
    return {
        name: [read_rank(node.directory / name, rank) for rank in range(case.ranks)]
        for name, case in cases.items()
    }


def read_rank(folder, rank):
    own, now = (
        json.loads((folder / f"{rank}.{kind}").read_text()) for kind in ("json", "snapshot")
    )
    return Rank(folder, own, now, (folder / f"{rank}.out").read_text())
