"""One run of torch.compile's compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from otel_train.core.stacks import Frame
from otel_train.core.stored import Stored

# torch's reason quotes the script's variables. These words of ours say what kind of reason it is.
_TRIGGERS = {
    "size mismatch": "a tensor's shape changed",
    "rank mismatch": "a tensor's shape changed",
    ".size()": "a tensor's shape changed",
    "stride mismatch": "a tensor's strides changed",
    "dtype mismatch": "a tensor's dtype changed",
    "requires_grad mismatch": "a tensor's requires_grad changed",
    "GLOBAL_STATE": "a global setting such as grad mode changed",
    " == ": "a Python value changed",
}


@dataclass(frozen=True, kw_only=True)
class CompileNote(Stored):
    """What an incident or a profile keeps of a `Compile`."""

    seconds: float = 0.0
    place: Frame | None = None
    is_recompile: bool = False
    trigger: str | None = None  # the kind of reason, in words that anyone may see
    reason: str | None = None  # an endpoint does not show it
    hit_limit: bool = False


class Compile(NamedTuple):
    """As torch has recorded it."""

    began_at: float  # in Unix time
    seconds: float
    place: Frame | None  # the function that was compiled
    reason: str | None  # torch's, if it had compiled that function before
    hit_limit: bool = False  # of recompiles, so that the function now runs uncompiled

    def note(self) -> CompileNote:
        triggers = (words for sign, words in _TRIGGERS.items() if sign in (self.reason or ""))
        return CompileNote(
            seconds=round(self.seconds, 4),
            place=self.place,
            is_recompile=self.reason is not None,
            trigger=next(triggers, None),
            reason=self.reason,
            hit_limit=self.hit_limit,
        )
