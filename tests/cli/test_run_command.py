import json
import sys
from pathlib import Path

import pytest

from tests.support import garbage
from tests.support.ports import free_port
from tests.support.processes import PRELUDE
from tests.support.run_logs import last_settings

UNEDITED = garbage.SCRIPT + PRELUDE.replace(", otel_train", "")
RUN = ("-m", "otel_train", "run")


def models(scrape):
    return [sample.labels["model"] for sample in scrape.select("train_run_info")]


def test_arguments_exit_code_and_traceback_stay_the_scripts_own(node, tmp_path):
    source = """
        import json
        print(json.dumps([sys.argv, __name__, sys.path, sys.flags.optimize]))
        train(3)
        raise ValueError("the script's own")
    """
    command = [node.write(source, prelude=UNEDITED), "-m", "--help", "a b", "--"]
    plain, ours = (
        node.python("-O", *command),
        node.python("-O", *RUN, *command, OTEL_TRAIN_LOG_DIR=tmp_path),
    )
    assert json.loads(ours.finish(1).out) == json.loads(plain.finish(1).out)
    lines = [line for line in ours.err.splitlines() if not line.startswith("otel-train:")]
    assert lines == plain.err.splitlines()
    scrape = node.scrape()
    assert (scrape.states(), scrape.value("train_tokens_total")) == ({0: "failed"}, 24)
    (log,) = tmp_path.glob("*/rank-0.jsonl")
    assert last_settings(log.parent)["arguments"] == command[1:]


def test_a_module_runs_and_the_code_that_main_returns_is_seen(node):
    source = """
        import sys
        def main():
            assert "torch" not in sys.modules and sys.hidden_ran
            exec(sys.argv[1] + "train(2)", {})
            return 7
        sys.exit(main())
    """
    folder = node.write(source, "job.py", prelude="").parent
    (folder / "sitecustomize.py").write_text("import sys; sys.hidden_ran = True")
    node.python(*RUN, "-m", "job", UNEDITED, PYTHONPATH=folder).finish(7)
    scrape = node.scrape()
    assert (scrape.states(), scrape.value("train_steps_total")) == ({0: "failed"}, 2)
    assert scrape.select("train_run_info")[0].labels["run_id"].startswith("job-")


@pytest.mark.parametrize(
    "source",
    [
        # A teacher that is larger, and has an optimizer, but never trains.
        "idle = torch.nn.Linear(99, 99); torch.optim.SGD(idle.parameters()); train(3)",
        "train(1); probe = torch.nn.Linear(99, 99); torch.optim.SGD(probe.parameters()); train(2)",
        "import otel_train; otel_train.instrument(model, run_id='mine'); train(3)",
    ],
    ids=["idle model", "later probe", "own call"],
)
def test_one_run_is_reported_of_the_model_that_trains(node, source):
    node.python(*RUN, node.write(source, prelude=UNEDITED)).finish()
    scrape = node.scrape()
    assert (models(scrape), scrape.value("train_steps_total")) == (["Sequential"], 3)


DISTRIBUTED = """
    import sys, torch
    def work(rank=-1, address=None):
        model = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))
        optimizer = torch.optim.SGD(model.parameters())
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            model(torch.zeros(2, 4, dtype=torch.long)).mean().backward()
            optimizer.step()
        del model  # or DDP may deadlock as it frees the group
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, (sys.argv[1],), 2) if sys.argv[1:] else work()
"""


@pytest.mark.parametrize("launcher", ["torchrun", "mp.spawn"])
def test_every_rank_is_instrumented_under_one_run_id(node, launcher):
    script = node.write(DISTRIBUTED, prelude=garbage.SCRIPT)
    if launcher == "torchrun":
        node.torchrun(2, *RUN, script).finish()
    else:
        node.python(*RUN, script, f"tcp://127.0.0.1:{free_port()}").finish()
    scrape = node.scrape()
    assert scrape.by_rank("train_tokens_total") == {0: 16, 1: 16}
    assert scrape.states() == {0: "finished", 1: "finished"}
    assert len({sample.labels["run_id"] for sample in scrape.select("train_run_info")}) == 1


def test_opentelemetry_instrument_finds_the_entry_point(node):
    command = Path(sys.executable).with_name("opentelemetry-instrument")
    node.start(command, sys.executable, node.write("train(3)", prelude=UNEDITED)).finish()
    assert node.scrape().value("train_tokens_total") == 24


@pytest.mark.parametrize(
    ("words", "message"), [([], "name a script"), (["nope.py"], "no file 'nope.py'")]
)
def test_a_missing_script_is_named(node, words, message):
    assert message in node.python(*RUN, *words).finish(2).err
