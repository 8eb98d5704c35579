"""What a custom scalar's name says of it. The logs and the metrics keep every name regardless."""

from __future__ import annotations

import functools
import re

_EVAL_WORDS = frozenset({"eval", "evaluation", "val", "valid", "validation", "dev", "test"})
# Counters, and a trainer's own timing of itself, whatever split they are of.
_BOOKKEEPING = re.compile(
    r"(.* )?(epochs?|runtime|flos|model preparation time|jit compilation time"
    r"|(samples|steps|tokens|batches|items) (per sec|per second|seen)|num tokens)"
    r"|(train |trainer |global )*(step|iter|iteration)|v num|hp metric"
)
# By the run log's name for our own figure.
_COPIES = {
    "loss": re.compile(r"(train |training )?loss( step| epoch)?|loss train(ing)?"),
    "learning_rate": re.compile(r"(train )?(lr|learning rate)( .*)?"),
    "grad_norm": re.compile(r"(train )?grad(ient)? norm"),
}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


@functools.lru_cache(maxsize=2048)
def copy_of(name: str) -> str | None:
    """Which of `loss`, `learning_rate` and `grad_norm` a scalar of this name repeats."""
    words = " ".join(_words(name))
    return next((own for own, pattern in _COPIES.items() if pattern.fullmatch(words)), None)


@functools.lru_cache(maxsize=2048)
def is_bookkeeping(name: str) -> bool:
    """Whether it says nothing of the model, as `epoch` and `eval_runtime` do not."""
    words = _words(name)
    # Lightning ends a metric's name in `_epoch` for its mean over an epoch.
    if words[-1:] == ["epoch"] and not set(words[:-1]) <= {"train", "trainer", "current"}:
        return False
    return _BOOKKEEPING.fullmatch(" ".join(words)) is not None


@functools.lru_cache(maxsize=2048)
def is_eval(name: str) -> bool:
    """Whether it is a result on held-out data, such as `eval_loss` or `val/accuracy`."""
    return not _EVAL_WORDS.isdisjoint(_words(name)) and not is_bookkeeping(name)
