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


class Look(NamedTuple):
    """How every picture of a budget shows a part."""

    title: str
    colour: str


# In the order in which they are stacked. Only a comparison of ranks gives `imbalance`.
PARTS = {
    "ideal": Look("FLOPs at peak", "#009e73"),
    "compute": Look("Other compute", "#a6dba0"),
    "recomputation": Look("Recomputation", "#8c6d31"),
    "optimizer": Look("Optimizer", "#f0e442"),
    "data": Look("Data loading", "#e69f00"),
    "other": Look("Rest of the loop", "#999999"),
    "starved": Look("Starved by the host", "#d7301f"),
    "imbalance": Look("Imbalance", "#cc79a7"),
    "wait_dp": Look("Wait, dp", "#0072b2"),
    "wait_tp": Look("Wait, tp", "#8fd3f8"),
    "wait_pp": Look("Pipeline bubble", "#6a3d9a"),
    "wait_cp": Look("Wait, cp", "#17becf"),
    "wait_ep": Look("Wait, ep", "#fbcfe8"),
    "wait_other": Look("Wait, other", "#4d4d4d"),
}
