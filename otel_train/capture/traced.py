"""How a hook reports from inside code that Dynamo is tracing, without a break or a recompile.

Such a hook cannot call out, and Dynamo guards on whatever it reads: a counter or a list would
recompile at every step. So it links a new Entry in front of the last one, whose type is all that
is guarded. Dynamo replays that write after each run, and the next untraced hook takes the chain.
"""

from __future__ import annotations

from typing import Any

from otel_train.capture import private


class Entry:
    def __init__(self, kind: str, payload: tuple[Any, ...], earlier: Entry | None) -> None:
        self.kind = kind
        self.payload = payload
        self.earlier = earlier


class Mailbox:
    def __init__(self) -> None:
        self.empty = self.latest = Entry("", (), None)
        # A flag and no entry, or a model that only ever infers would grow the chain for good.
        self.evaluated = False

    def post(self, kind: str, *payload: Any) -> None:
        private.write_while_traced(_link, self, kind, payload)

    def post_eval(self) -> None:
        private.write_while_traced(_flag, self)

    def take(self) -> list[Entry]:
        entries = []
        entry, self.latest = self.latest, self.empty
        while entry.earlier is not None:
            entries.append(entry)
            entry = entry.earlier
        return entries[::-1]


def _link(mailbox: Mailbox, kind: str, payload: tuple[Any, ...]) -> None:
    mailbox.latest = Entry(kind, payload, mailbox.latest)


def _flag(mailbox: Mailbox) -> None:
    mailbox.evaluated = True
