"""The rules on seeded random histories, against a plain model of what the status should be."""

import random

from tests.support import fleet
from tests.support.promtool import STATUS_FIELDS, Story

FINISHED, STOPPED, STARTING, STEPPING, FAILED, VANISHED = 0, 1, 2, 3, 7, 8
ENDS = {"finished": FINISHED, "stopped": STOPPED, "failed": FAILED, "lost": FAILED, None: VANISHED}
PAGES = {FAILED: "TrainRankFailed", VANISHED: "TrainRunVanished"}
# A scrape, and the two minutes for which an end is looked back on.
SETTLED_MINUTES = 3.5
PAGED_MINUTES = SETTLED_MINUTES + 5
SEEDS = range(10)


class History:
    def __init__(self, seed):
        self.story, self.expected, self.events = Story(STATUS_FIELDS).remove(), [], []
        self._random, self._run = random.Random(seed), f"seed-{seed}"
        self._hosts, self._size, self._target = f"{self._run}-0", 4, {}
        self._start()
        while self.story.now < 45 * 60:
            self._random.choice([self._miss_scrapes, self._restart, self._restart, self._move])()
        self._end()
        self._hold(self._status, PAGED_MINUTES)

    def _note(self, *event):
        self.events.append((self.story.now, *event))

    def _hold(self, status, minutes):
        self.story.wait(minutes)
        run, now = f'run_id="{self._run}"', self.story.now
        firing = f'ALERTS{{{run}, severity="critical", alertstate="firing"'
        pages = f'count by (alertname) ({firing}, alertname!~"TrainRestartLoop|TrainNoProgress"}})'
        if minutes >= SETTLED_MINUTES:
            self.expected.append((f"max(run:train_status:code{{{run}}})", status, now))
        if minutes >= (PAGED_MINUTES if status in PAGES else SETTLED_MINUTES):
            due = [({"alertname": PAGES[status]}, 1)] if status in PAGES else []
            self.expected.append((pages, due, now))

    def _start(self, outlived_by=()):
        self._size = self._random.choice([self._size, self._size, 2, 4, 6])
        # A new pod at the old address, a label of the user's that changes, or the very same series.
        if label := self._random.choice(["pod", "commit", None]):
            self._target = {**self._target, label: f"{label}-{self.story.now}"}
        self._note("start", self._size, self._hosts, label)
        fields = {"run_id": self._run, "target": self._target, "hosts": self._hosts}
        new = fleet.job(self._size, self.story.now, held_in="startup", has_layout=False, **fields)
        self.story.ranks += new
        if outlived_by:
            self.story.wait(0.5)
            for rank in outlived_by:
                rank.state = "lost"
            self.story.wait(2).ranks = new
        else:
            self._hold(STARTING, self._random.choice([0.5, 1, SETTLED_MINUTES]))
        self.story.set(held_in=None, has_layout=True)
        self._hold(STEPPING, SETTLED_MINUTES)
        self.expected.append(
            (f'sum(run:train_ranks:count{{run_id="{self._run}"}})', self._size, self.story.now)
        )

    def _end(self):
        state = self._random.choice(list(ENDS))
        self._note("end", state)
        self._status = ENDS[state]
        if state in ("failed", "lost"):
            first = self._random.choice(self.story.ranks)
            first.state = state
            self.story.wait(1 / 6).set(state="stopped")
            first.state = state
        elif state:
            self.story.set(state=state)
        self.story.wait(self._random.choice([1, 2]) if state else 0).remove()

    def _restart(self):
        self._end()
        self._hold(self._status, self._random.choice([0, 0, 1, SETTLED_MINUTES, PAGED_MINUTES]))
        if self._random.random() < 0.3:
            self._hosts = f"{self._run}-{self.story.now}"
        self._start()

    def _move(self):
        """The old processes are killed only once the new ones have started."""
        self._note("move")
        self._hosts = f"{self._run}-{self.story.now}"
        self._start(outlived_by=list(self.story.set(held_in="backward").ranks))

    def _miss_scrapes(self):
        self.story.unreachable = {self._random.choice(self.story.ranks).host}
        self._note("unreachable", self.story.unreachable)
        status = VANISHED if self._size == 2 else STEPPING
        self._hold(status, self._random.choice([1, SETTLED_MINUTES, PAGED_MINUTES]))
        self.story.unreachable = set()
        self._hold(STEPPING, SETTLED_MINUTES)


def test_the_status_and_the_pages_follow_restarts_moves_resizes_missed_scrapes_and_ends(tmp_path):
    histories = [History(seed) for seed in SEEDS]
    for seed, history in zip(SEEDS, histories, strict=True):
        print(seed, history.events)
    expected = [answer for history in histories for answer in history.expected]
    statuses = {result for query, result, _ in expected if "status" in query}
    assert statuses == {*ENDS.values(), STARTING, STEPPING}
    Story.together(history.story for history in histories).check(tmp_path, expected)
