"""The budget of a mean step, as the shipped rules work it out. Each story is a run of its own."""

from deploy.generator.budget import OF_RUN
from tests.support.promtool import STATUS_FIELDS, Story

FIELDS = (*STATUS_FIELDS, "step_seconds", "part_seconds", "wait_seconds", "starved_seconds")
# 16,384 tokens of 48 GFLOPs each, at 989 TFLOP/s.
IDEAL = 0.795
# A step of 2 s that is busy for 70% of it: 2% in data, 9.8% in the optimizer, and 1% starved.
USUAL = {
    "ideal": IDEAL,
    "compute": 0.349,
    "optimizer": 0.196,
    "data": 0.04,
    "starved": 0.02,
    "wait_dp": 0.3,
    "wait_pp": 0.3,
}
# The same work in a step of 4 s, with 2 s more in a wait that is new.
SLOWED = {
    "step_seconds": 4.0,
    "busy_share": 0.35,
    "data_share": 0.01,
    "starved_share": 0.005,
    "wait_weights": {"dp": 0.3, "pp": 0.3, "ep": 2},
}
# The made-up optimizer grows with the step.
SLOWED_PARTS = USUAL | {"optimizer": 0.396, "compute": 0.149, "wait_ep": 2}


class Runs:
    """Stories for one start of promtool, and what each must show."""

    def __init__(self):
        self.stories, self.answers = [], []

    def start(self, name, **fields):
        self.stories.append(Story(FIELDS, run_id=name, **fields))
        self._name = name
        return self.stories[-1]

    def shows(self, parts, *minutes):
        """The latest story does at these minutes, to the millisecond."""
        query = f'round(1000 * sum by (part) ({OF_RUN}{{run_id="{self._name}"}}))'
        rows = [({"part": part}, round(1000 * s)) for part, s in parts.items() if s]
        self.answers += [(query, rows, 60 * minute) for minute in minutes]

    def check(self, folder):
        Story.together(self.stories).check(folder, self.answers)


def test_the_budget_is_that_of_the_latest_steps_whatever_comes_between_them(tmp_path):
    runs = Runs()
    runs.start("steady").wait(12)
    runs.shows(USUAL, 2, 4, 6, 12)

    runs.start("slowed").wait(5).set(**SLOWED).wait(7)
    runs.shows(USUAL, 4)
    runs.shows(SLOWED_PARTS, 8, 10)
    # While the mean step holds both kinds, a part that has not changed must not seem to.
    unchanged = f'round(1000 * max({OF_RUN}{{run_id="slowed", part="ideal"}}))'
    runs.answers.append((unchanged, 1000 * IDEAL, 6 * 60))

    for phase in ("eval", "checkpoint", "backward"):
        runs.start(phase).wait(3).set(held_in=phase).wait(6).set(held_in=None).wait(3)
        runs.shows(USUAL, 4, 6, 8, 10, 12)

    runs.start("long", step_seconds=320.0).wait(16)
    long = {part: 160 * s for part, s in USUAL.items()} | {"ideal": IDEAL, "compute": 182.245}
    runs.shows({}, 4)
    runs.shows(long, 8, 10, 12, 14, 16)

    # The new processes have the same series as the old, and soon as high a count.
    story = runs.start("restarted").wait(3).remove().start(run_id="restarted", held_in="startup")
    story.wait(3).set(held_in=None, **SLOWED).wait(4)
    runs.shows({}, 4, 6)
    runs.shows(SLOWED_PARTS, 8, 10)
    runs.start("at-once").wait(2.5).remove().start(run_id="at-once", **SLOWED).wait(5.5)
    runs.shows(SLOWED_PARTS, 4, 6, 8)

    # After missed scrapes, the totals of a process's whole life must not pass for the latest.
    story = runs.start("unscraped").wait(4).set(**SLOWED).wait(2)
    story.unreachable = {"node-1"}
    story.wait(2).unreachable = set()
    story.wait(4)
    runs.shows({}, 8, 10)
    runs.shows(SLOWED_PARTS, 12)

    runs.start("finished").wait(4).set(state="finished").wait(2)
    runs.shows({}, 6)
    runs.check(tmp_path)


def test_the_parts_add_up_to_the_step_where_ranks_differ_or_lack_a_part(tmp_path):
    runs = Runs()
    # Only the first stage recomputes, and only the second waits for it.
    unlike = USUAL | {"recomputation": 0.15, "compute": 0.349, "wait_pp": 0.15}
    first = {"busy_share": 0.85, "recomputed_share": 0.15, "wait_weights": {"dp": 1}}
    runs.start("stages").set(0, 1, **first).wait(4)
    runs.shows(unlike, 4)
    # Rank 1235 is no witness, which leaves its stage with half as many as the other.
    runs.start("large").set(0, 1, **first).set(3, target={"rank": "1235"}).wait(4)
    runs.shows(unlike, 4)

    runs.start("cpu", has_peak=False, starved_share=None).wait(4)
    runs.shows(USUAL | {"ideal": 0, "starved": 0, "compute": 1.164}, 4)
    runs.start("one-unknown-card").set(3, has_peak=False).wait(4)
    runs.shows(USUAL | {"ideal": 0, "compute": 1.144}, 4)
    runs.start("graphs", in_graphs=True).wait(4)
    runs.shows(USUAL | {"wait_dp": 0, "wait_pp": 0, "compute": 0.949}, 4)
    runs.start("no-stages", target={"pp_rank": ""}).wait(4)
    runs.shows(USUAL, 4)

    runs.start("one-older-rank").set(3, has_budget=False).wait(4)
    runs.shows(USUAL, 4)
    runs.start("an-older-stage").set(2, 3, has_budget=False).wait(4)
    runs.shows({}, 4)
    runs.check(tmp_path)
