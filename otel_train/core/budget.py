"""The parts that a step's time is divided into. They do not overlap, so they add up to it."""

from __future__ import annotations

from typing import NamedTuple

from otel_train.core.records import AXES

# A wait on a group that lies along none of the layout's axes, or whose group is not known.
OTHER_AXIS = "other"
WAIT_AXES = (*AXES, OTHER_AXIS)
WAIT_PARTS = {axis: f"wait_{axis}" for axis in WAIT_AXES}
# The time in which a rank neither waits for others nor starves.
WORK_PARTS = ("ideal", "compute", "recomputation", "optimizer", "data", "other")
# Where one of these is not known its time is in another part, so it counts only if nearly all of
# a rank's steps have it, and all of the ranks.
ALL_OR_NONE = ("ideal", "starved")


class Look(NamedTuple):
    """How every picture of a budget shows a part."""

    title: str
    colour: str


# In the order in which they are stacked. Only a comparison of ranks gives `imbalance`.
PARTS = {
    "ideal": Look("FLOPs at peak", "#3f8565"),
    "compute": Look("Other compute", "#53c67c"),
    "recomputation": Look("Recomputation", "#964001"),
    "optimizer": Look("Optimizer", "#ffe00e"),
    "data": Look("Data loading", "#f79200"),
    "other": Look("Rest of the loop", "#94979e"),
    "starved": Look("Starved by the host", "#db4903"),
    "imbalance": Look("Imbalance", "#a265b2"),
    "wait_dp": Look("Wait, dp", "#3f00fe"),
    "wait_tp": Look("Wait, tp", "#23dcff"),
    "wait_pp": Look("Pipeline bubble", "#770a98"),
    "wait_cp": Look("Wait, cp", "#6686ff"),
    "wait_ep": Look("Wait, ep", "#ffa9c5"),
    "wait_other": Look("Wait, other", "#585766"),
}
