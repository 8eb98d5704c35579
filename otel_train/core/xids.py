"""What each of NVIDIA's XID codes means, and what it calls for.

The actions follow the immediate ones of https://docs.nvidia.com/deploy/xid-errors, as copied in
https://github.com/leptonai/gpud/blob/4a8de33a/components/accelerator/nvidia/xid/catalog_generated.go
"""

from __future__ import annotations

from typing import Literal, NamedTuple

# In turn: nothing; mend a kernel; restart the program; read the driver's log, on which the action
# depends; and take the node out of service.
Action = Literal["none", "debug", "restart", "inspect", "drain"]

FALLEN_OFF_BUS = 79

_MEANINGS: dict[Action, dict[tuple[int, ...], str]] = {
    "none": {
        (37, 38): "an error in the driver's firmware",
        (44,): "a fault in a context switch",
        (63,): "a bad row of memory, which is to be remapped",
        (66, 67): "an illegal access by the driver",
        (92,): "a high rate of single-bit ECC errors",
        (93,): "wear of the card's InfoROM",
        (106, 107): "a test message",
        (121,): "an error on the chip-to-chip link",
        (137,): "an NVLink privilege error",
        (141,): "an error in CUDA's fast path",
        (152, 153): "an error in the deep learning accelerator",
        (157,): "a part of the GPU that could not be retired",
        (160,): "a channel that has been retired",
        (161,): "a channel that could not be retired",
        (162,): "that power smoothing is on again",
        (163,): "that power smoothing is off",
        (164, 165): "wear of the circuit for power smoothing",
    },
    "debug": {
        (13,): "an exception in a kernel, such as an index out of range",
        (31,): "a page fault, as from an illegal memory address",
        (43,): "a fault in the program, on which the GPU stopped its work",
        (45,): "a clean-up after the program was ended, or after another error",
    },
    "restart": {
        (8,): "a timeout, on which the GPU stopped its work",
        (11, 25, 32, 80): "an invalid or corrupted stream of commands",
        (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)): "an error in a copy engine",
        (60, 68, 83, 84, 86, 88, 89, 96, 97, 98, 139): "an error in a video engine",
        (69,): "an invalid command to the graphics engine",
        (82, *range(99, 106)): "an error in a JPEG engine",
        (94,): "an ECC error that was contained to one program",
    },
    "inspect": {
        (61,): "a warning from the GPU's microcontroller",  # not used from Ampere on
        (78,): "a virtual GPU that could not be started",
        (142,): "an error in a video encoder",
        tuple(range(144, 151)): "an NVLink error, which may or may not be fatal",
        (151,): "a failed rotation of keys",
        (154,): "a change in the recovery that the card needs",
        (159,): "an error on the link between the CPU and the GPU",
        (166, 170): "an error in confidential computing",
        (167,): "a fatal timeout on PCIe",
        (168,): "errors in the card's protected memory",
        (169,): "a halt of the GPU's security processor",
    },
    "drain": {
        (46, 158): "a timeout from which the GPU cannot recover",
        (48,): "a double-bit ECC error",
        (54,): "that the card's auxiliary power is not connected",
        (62,): "a halt of the GPU's microcontroller",
        (64,): "a bad row of memory, which could not be remapped",
        (74, 155): "an NVLink error",
        (FALLEN_OFF_BUS,): "a GPU that has fallen off the bus",
        (95,): "an ECC error that could not be contained",
        (109,): "a timeout in a context switch",
        (110,): "a security fault in the GPU",
        (119,): "a timeout in the GPU's system processor",
        (120,): "an error in the GPU's system processor",
        (136,): "an NVLink that could not be brought up",
        (140,): "an ECC error that could not be recovered from",
        (143,): "a GPU that could not be initialised",
        (156,): "a part of the GPU that has been retired",
        (171, 172): "an uncorrectable error in the card's memory",
    },
}


class Xid(NamedTuple):
    """One code of the catalogue."""

    meaning: str | None  # as it follows "which means"
    action: Action


_CATALOGUE = {
    code: Xid(meaning, action)
    for action, meanings in _MEANINGS.items()
    for codes, meaning in meanings.items()
    for code in codes
}


def look_up(code: int) -> Xid:
    return _CATALOGUE.get(code, Xid(None, "inspect"))
