import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.models import torch_flops
from tests.support.processes import ROOT, eventually, program

EXAMPLE = ROOT / "examples" / "finetune_distilgpt2.py"
RANKS, STEPS, ROWS, LENGTH, PEAK = 2, 4, 2, 32, 1e11


def eager_twin():
    from transformers import AutoModelForCausalLM

    try:
        name = "distilbert/distilgpt2"
        return AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").train()
    except OSError:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded from Hugging Face")


def test_two_ranks_under_torchrun_reach_a_real_prometheus(node):
    promtool, query = program("promtool"), node.prometheus()
    batch = torch.randint(50257, (ROWS, LENGTH))
    step_flops = torch_flops(eager_twin(), {"input_ids": batch, "labels": batch})
    sizes = [f"--steps={STEPS}", f"--batch-size={ROWS}", f"--length={LENGTH}"]
    sizes += ["--eval-every=2", f"--output={node.directory / 'model'}"]

    # Huge pages spare the model's large tensors two million page faults.
    variables = {"OTEL_TRAIN_PEAK_FLOPS": PEAK, "THP_MEM_ALLOC_ENABLE": 1}
    job = node.torchrun(RANKS, EXAMPLE, ROOT / "LICENSE", *sizes, fresh=True, **variables)
    live = node.scrape_when(lambda scrape: scrape.by_rank("train_loss") or job.poll(), 300)
    job.finish()
    eventually(lambda: query('sum(train_run_state{state="finished"})') == {None: RANKS})

    printed = re.findall(rf"rank (\d) step {STEPS} loss (\S+)", job.out)
    assert query("train_loss") == {rank: float(loss) for rank, loss in printed}
    assert len(set(query("train_loss").values())) == RANKS
    assert query("sum(train_tokens_total)") == {None: RANKS * STEPS * ROWS * LENGTH}
    flops = query("sum(train_flops_total)")[None]
    assert flops == pytest.approx(RANKS * STEPS * step_flops, rel=0.01)
    from_rates = "train_device_tokens_per_second * train_model_token_flops"
    mfu = query("train_mfu_ratio")
    assert mfu == pytest.approx(query(f"{from_rates} / train_device_peak_flops_per_second"))
    step_seconds = query("train_step_duration_seconds")
    assert mfu == pytest.approx({r: step_flops / step_seconds[r] / PEAK for r in "01"}, rel=0.01)
    assert query('train_steps_total{dp_rank="1",pp_rank="0",tp_rank="0"}') == {"1": STEPS}
    assert query("sum(train_telemetry_errors_total)") == {None: 0}
    assert job.err.count("otel-train:") == 1, job.err
    assert query('sum(train_incidents_total{kind!="slow_step"})') == {None: 0}
    assert query('train_phase_time_seconds_total{phase="eval"} > 0').keys() == {"0"}

    check = subprocess.run(
        [promtool, "check", "metrics"], input=live.text.encode(), capture_output=True
    )
    assert (check.returncode, check.stderr) == (0, b"")


def test_the_call_is_its_only_line_about_us():
    lines = [line.strip() for line in EXAMPLE.read_text().splitlines() if "otel_train" in line]
    assert lines == ["import otel_train", "otel_train.instrument(model)"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_text_as_editors_save_it(tmp_path, encoding):
    from examples.finetune_distilgpt2 import read_text

    (tmp_path / "book.txt").write_bytes("café\r\nau lait".encode(encoding))
    assert read_text(tmp_path / "book.txt") == "café\nau lait"
    with pytest.raises(SystemExit, match=r"cannot read missing\.txt"):
        read_text(Path("missing.txt"))
