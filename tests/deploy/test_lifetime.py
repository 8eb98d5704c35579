"""The account of a run's whole life, on made-up runs whose every minute is known."""

from tests.support.boards import expression_of, interpolate
from tests.support.promtool import STATUS_FIELDS, Story

STEPS_A_MINUTE = 30
FIELDS = (*STATUS_FIELDS, "phase_seconds", "steps", "global_step", "max_step_seconds")


def start(story, size=4, minutes=2, **fields):
    story.start(size, held_in="startup", has_layout=False, **fields).wait(minutes)
    return story.set(held_in=None, has_layout=True)


def pause(story, phase, minutes):
    return story.set(held_in=phase).wait(minutes).set(held_in=None)


def die(story, down):
    return story.set(state="lost").wait(1).remove().wait(down - 1)


def life(run_id):
    """Twenty minutes of steps, with a checkpoint after the first ten."""
    story = start(Story(FIELDS).remove(), run_id=run_id).wait(10)
    return pause(story, "checkpoint", 3).wait(10)


def parts(run_id, series="seconds", within=0.1, **minutes):
    name = f'run:train_lifetime_{series}:sum{{run_id="{run_id}"'
    expected = dict.fromkeys(("repeated", "downtime", "checkpoint", "eval", "stall"), 0) | minutes
    return [
        (f'abs(sum({name}, part="{part}"}}) / 60 - {value}) > {within}', [])
        for part, value in expected.items()
    ] + [(f"count({name}}})", 7), (f"round(sum({name}}}) / 60)", sum(expected.values()))]


def test_each_minute_goes_to_its_part_and_the_parts_add_up(tmp_path):
    lives = {}

    # It hangs, is killed, and resumes from the checkpoint on half the ranks. The clock of its
    # new host is an hour behind.
    story = die(pause(life("resumed"), "backward", 8), 5).with_clock("spare-0", -3600)
    start(story, 2, 1, run_id="resumed", first_step=10 * STEPS_A_MINUTE, hosts="spare").wait(6)
    pause(story, "eval", 4).wait(1)
    goodput = 'round(100 * max(run:train_lifetime_goodput:ratio{run_id="resumed"}))'
    cost = interpolate(expression_of("run", "Cost", "stat"), "resumed", price="3")
    unpriced = interpolate(expression_of("run", "Cost", "stat"), "resumed", price="")
    minutes = {"startup": 3, "kept": 17, "repeated": 10, "checkpoint": 3, "eval": 4, "stall": 8}
    on_gpus = {"startup": 10, "kept": 54, "repeated": 40, "checkpoint": 12, "eval": 8, "stall": 32}
    lives[story] = [
        *parts("resumed", downtime=5, **minutes),
        *parts("resumed", "gpu_seconds", 1, **on_gpus | {"downtime": 20}),
        (goodput, round(100 * 17 / 50)),
        (f"round({cost})", round(176 / 60 * 3)),
        (unpriced, []),
    ]

    # It begins again from nothing, in the very same series, after longer than the rules remember.
    story = start(die(life("anew"), 70), run_id="anew").wait(5)
    lives[story] = parts("anew", startup=4, kept=5, repeated=20, checkpoint=3, downtime=70)

    # One restart fails before its first step, and the next goes on from where the run stopped.
    story = die(start(die(life("twice"), 2), run_id="twice"), 2)
    start(story, run_id="twice", first_step=20 * STEPS_A_MINUTE).wait(5)
    lives[story] = parts("twice", startup=6, kept=25, checkpoint=3, downtime=4)

    # The restart is quick, and into the same series, of which it has only some at first.
    story = life("quick").set(state="lost").wait(1).remove()
    story.start(run_id="quick", first_step=10 * STEPS_A_MINUTE, held_in="startup", is_settling=True)
    story.wait(2).set(held_in=None, is_settling=False).wait(5)
    lives[story] = parts("quick", startup=4, kept=15, repeated=10, checkpoint=3, downtime=1)

    # Rank 0 misses scrapes, and the script goes back to the checkpoint without a restart.
    story = life("rewound")
    story.unreachable = {"node-0"}
    story.wait(15).unreachable = set()
    story.wait(2).set(first_step=-27 * STEPS_A_MINUTE).wait(3)
    lives[story] = parts("rewound", startup=2, kept=13, repeated=27, checkpoint=3)

    # A hang that passes is known to within a scrape.
    story = pause(life("hung"), "forward", 9).wait(5)
    lives[story] = parts("hung", within=1, startup=2, kept=25, checkpoint=3, stall=9)

    for story in lives:
        story.set(state="finished").wait(1.5)
    answers = [(*answer, story.now) for story, own in lives.items() for answer in own]
    Story.together(lives).check(tmp_path, answers)
