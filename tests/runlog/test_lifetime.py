import json
from itertools import pairwise
from statistics import median

import pytest

from otel_train.cli import logs
from otel_train.core.timestamps import unix_time
from otel_train.runlog.offline.lifetime import lifetime_of
from tests.support.incidents import output_of, why
from tests.support.run_logs import START, as_report, part, row, write


def life_in(folder):
    with logs.opened([folder]) as (source,), logs.reading("Reading", [source]) as reader:
        return lifetime_of(source, reader)


def known(values):
    return pytest.approx({part: value for part, value in values.items() if value})


def delay(rows, step, phase, seconds):
    """Add time to a step, which moves all that follows."""
    index = next(n for n, each in enumerate(rows) if each.get("global_step") == step)
    rows[index]["phase_seconds"] = {**rows[index]["phase_seconds"], phase: seconds}
    for each in rows[index:]:
        each["created_at"] = row("", unix_time(each["created_at"]) - START + seconds)["created_at"]
    return rows


def troubled(rank, size_after=2):
    """It hangs for 100 s after step 61, is down for 200 s, and goes on from step 50."""
    first = part(range(1, 62), float, rank=rank, size=4, end=None)
    first[0]["info"]["device"] = "NVIDIA H100"
    # The other ranks wait in their backward while rank 0 saves.
    delay(first, 51, "other" if rank else "checkpoint", 20)
    first.append(row("sample", 190))
    second = part(range(51, 102), float, at=390, rank=rank, size=size_after)
    delay(delay(second, 60, "eval", 7), 90, "other", 30)
    return first + second * (rank < size_after)


def test_the_parts_add_up_to_the_wall_time_and_to_the_gpu_hours(tmp_path):
    life = life_in(write(tmp_path, *map(troubled, range(4))))
    before = {"startup": 9, "kept": 50, "repeated": 11, "checkpoint": 20, "stall": 100}
    before["downtime"] = 200
    after = {"startup": 9, "kept": 51, "eval": 7, "stall": 30}
    for part_, seconds in life.seconds.items():
        old, new = before.get(part_, 0), after.get(part_, 0)
        assert (seconds, life.rank_seconds[part_]) == pytest.approx((old + new, 4 * old + 2 * new))
    assert life.goodput == pytest.approx(101 / 487)


def test_the_report_gives_the_split(tmp_path):
    text, _ = as_report(write(tmp_path, *map(troubled, range(4))))
    assert "Steps took 23% of that time: backward (11%), waiting for data (6%) and forward" in text
    assert "downtime (41%), stalls (27%), checkpoints (4%), start-up (4%) and eval (1%)." in text
    assert "Goodput is 20.7%: of the 8 min since the run first started, across 1 restart," in text
    assert "GPU-hours Kept steps 2 min 20.7% 0.0839 Repeated steps 11 s 2.3% 0.0122" in text


def test_why_gives_the_split_too(tmp_path):
    text = output_of("why", write(tmp_path, *map(troubled, range(4))))
    assert "The rest went to downtime (3 min), stalls (2 min), checkpoints (20 s)," in text
    # 4 ranks lose 340 s, and then 2 lose 46 s.
    assert "That is 0.4 GPU-hours." in text
    assert "waiting for data or for a rank does not lower it" in text
    assert "saving every" not in text
    assert why(tmp_path)["toy"]["goodput"]["goodput"] == pytest.approx(101 / 487)


def ended(state, at, **phases):
    return row("end", at, state=state, total_phase_seconds={"startup": 10, **phases})


STEPS = part(range(1, 6), float, end=None)  # whose last ends at 14 s
ENDS = {
    "saves and finishes": (
        [ended("finished", 50, checkpoint=30)],
        {"checkpoint": 30, "downtime": 6},
    ),
    "fails in a step": ([ended("failed", 14.5)], {"repeated": 0.5}),
    "is in a step": ([row("sample", 14.5)], {"kept": 5.5}),
    "hangs": ([row("sample", 74)], {"stall": 60}),
    "goes back by itself": (part(range(1, 6), float, at=2)[4:6], {"repeated": 2}),
    "restarts and never steps": (
        [*part([], float, at=20, end=None), row("sample", 50)],
        {"downtime": 6, "startup": 39},
    ),
    "outlives its restart": (
        [row("sample", 99), *part([6], float, at=44)],
        {"stall": 30, "startup": 19},
    ),
}


@pytest.mark.parametrize("end", ENDS)
def test_the_time_after_a_step(tmp_path, end):
    rows, parts = ENDS[end]
    seconds = life_in(write(tmp_path, STEPS + rows)).seconds
    assert {"startup": 9, "kept": 5, **parts} == known(seconds)


def test_an_interval_is_suggested_only_after_two_failures_and_a_checkpoint(tmp_path):
    def life_after(*ends, saves=True):
        rows = []
        for number, end in enumerate(ends):
            own = part(range(50 * number + 1, 50 * number + 51), float, at=100 * number, end=end)
            rows += delay(own, 50 * number + 25, "checkpoint", 4) if saves else own
        return life_in(write(tmp_path, rows))

    for life in (life_after("finished"), life_after("lost"), life_after("lost", "finished")):
        assert (life.advice(), life.to_json()["suggested_checkpoint_seconds"]) == (None, None)
    # Each of three starts runs for 10 s of start-up, 49 s of steps and 4 s of saving.
    life = life_after("lost", "failed", "finished")
    assert life.checkpoint_interval == pytest.approx((2 * 4 * 189 / 2) ** 0.5)
    assert "saving every 27 s loses the least time. It saved every 63 s." in life.advice()
    assert "no checkpoint was seen" in life_after("lost", "lost", saves=False).advice()


@pytest.mark.parametrize(
    ("phase", "seconds", "has_lost"),
    [("other", 2, False), ("eval", 60, False), ("checkpoint", 60, False), ("other", 60, True)],
)
def test_only_a_stall_or_a_repeat_is_a_loss_to_a_run_of_one_start(
    tmp_path, phase, seconds, has_lost
):
    rows = delay(part(range(1, 61), float), 30, phase, seconds)
    assert life_in(write(tmp_path, rows)).has_lost_time == has_lost


def test_a_real_kill_and_resume_gives_the_goodput_of_the_scripts_own_timestamps(node):
    source = """
        import json
        rank, is_resumed = int(os.environ["RANK"]), os.path.exists("saved")
        store = f"file://{os.getcwd()}/store-{is_resumed}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        if is_resumed:
            model.load_state_dict(torch.load("saved"))
        model = torch.nn.parallel.DistributedDataParallel(model)
        def note(*event):
            if rank == 0:
                print(json.dumps([*event, time.time()]), flush=True)
        note("start", 0)
        run = otel_train.instrument(model, log_dir="logs", start_step=40 * is_resumed)
        for step in range(1 + 40 * is_resumed, 101):
            time.sleep(0.1)
            train(1)
            note("step", step)
            if step == 40:
                with run.phase("checkpoint"):
                    if rank == 0:
                        torch.save(model.module.state_dict(), "saved")
                    time.sleep(0.5)
                note("saved", step)
            if step == 60 and rank == 1 and not is_resumed:
                os.kill(os.getpid(), 9)
        run.close()
    """
    job = node.torchrun(2, "--max-restarts=1", node.write(source), cwd=node.directory).finish()
    events = [json.loads(line) for line in job.out.splitlines()]
    lasted = {new[1]: new[2] - old[2] for old, new in pairwise(events) if new[0] == "step"}
    # The rest of a process's first step is warm-up.
    lasted |= dict.fromkeys((1, 41), median(lasted.values()))
    wall = events[-1][2] - events[0][2]
    life = life_in(node.directory / "logs")
    assert life.goodput == pytest.approx(sum(lasted.values()) / wall, abs=0.02)
    assert (life.wall_seconds, life.failures) == (pytest.approx(wall, rel=0.05), 1)
