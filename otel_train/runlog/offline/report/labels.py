"""Chooses the few settings that tell runs apart, and makes each run's label of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from otel_train.core.config import is_volatile
from otel_train.core.masking import MASK, name_words
from otel_train.runlog.offline.report import configs
from otel_train.runlog.offline.report.configs import (
    ARGUMENT,
    CONFIG,
    OPTIMIZER,
    TRAINER,
    Settings,
    Value,
)

_IN_A_LABEL = 3
_VALUE_WIDTH = 28
_SAYS_LITTLE = ("name", "type", "enable", "enabled", *map(str, range(10)))
_ON = Value("true", "true")
_OFF = Value("false", "false")
_UNSET = Value(configs.UNSET, None)
# Where a run's output goes and what it is called. The words of a setting's whole name must match.
_BOOKKEEPING = re.compile(
    r"(.* )?(out(put)?s?|log(s|ging)?|save|checkpoints?|ckpt|dump|cache|work|results?|runs?|exp"
    r"|experiment|tb|tensorboard|default root) ?(dir|directory|folder|path|dirpath|file|root)"
    r"|(.* )?(run|exp|experiment|job|trial|project) (name|id)"
    r"|(trainer |job )?(o|out|output|save|name|project|experiment|tags?|notes|description|port"
    r"|report to|disable tqdm|log level|(master|main process) (addr|port)|checkpoint load step)"
    r"|(.* )?(wandb|mlflow|trackio|hub)( .*)?"
)


@dataclass
class Setting:
    """One setting in all the runs, under the first of the names that carry it."""

    origin: str
    name: str
    values: list[Value | None]  # for each run. None is unknown.
    title: str = ""

    @property
    def differs(self) -> bool:
        return len({value.meaning for value in self.values if value}) > 1

    @property
    def words(self) -> list[str]:
        return name_words(self.name.rpartition(".")[2])

    def text(self, run: int) -> str:
        return value.text if (value := self.values[run]) else configs.UNKNOWN

    def short_text(self, run: int) -> str:
        """Paths mostly differ at their ends, and hashes at their beginnings."""
        if len(text := self.text(run)) <= _VALUE_WIDTH:
            return text
        return f"{text[:8]}…{text[9 - _VALUE_WIDTH :]}"


def _values(runs: Sequence[Settings], origin: str, name: str) -> list[Value | None]:
    """What only one class of trainer or optimizer has is no difference beside that of the class."""
    given = [run.get(origin, {}).get(name) for run in runs]
    if origin not in (CONFIG, ARGUMENT):
        return given
    is_flag = origin == ARGUMENT and name.startswith("-") and set(given) <= {_ON, None}
    unset = _OFF if is_flag else _UNSET
    return [(own or unset) if origin in run else None for run, own in zip(runs, given, strict=True)]


def _has_same_name(one: Setting, other: Setting) -> bool:
    """As `--weight-decay`, `weight_decay` and `--wd` have."""
    short, long = sorted((one.words, other.words), key=len)
    return bool(short) and short in (long, ["".join(word[0] for word in long)])


def _has_related_name(one: Setting, other: Setting) -> bool:
    """As `--grad-accum` and `gradient_accumulation_steps` have, or `--bs` and `batch_size`."""
    short, long = sorted((one.words, other.words), key=len)
    is_within = bool(short) and all(any(w.startswith(own) for w in long) for own in short)
    initials = "".join(word[0] for word in long)
    return is_within or (len(short) == 1 and len(short[0]) > 1 and short[0] in initials)


def _repeats(later: Setting, first: Setting) -> bool:
    """Whether it is the same setting, as the trainer's `learning_rate` is the argument `--lr`."""
    pairs = [
        (a.meaning, b.meaning) for a, b in zip(first.values, later.values, strict=True) if a and b
    ]
    given = [pair for pair in pairs if not {None, "null"}.intersection(pair)]
    if any(ours != theirs for ours, theirs in given):
        return False
    if not given:  # one run has it in its config, and another as an argument
        return later.origin != first.origin and _has_same_name(later, first)
    if later.origin == first.origin:  # `dp_size` only repeats `world_size`
        return first.name == "[world_size]" and later.differs
    if not later.differs:  # it may show that the runs with no such argument have the same value
        return _has_same_name(later, first)
    # An argument may have any name, so its values alone must show where it has gone.
    is_copy = later.origin in (TRAINER, OPTIMIZER) and given == pairs and len(set(pairs)) > 1
    return is_copy or _has_related_name(later, first)


def _is_bookkeeping(name: str) -> bool:
    return is_volatile(name) or _BOOKKEEPING.fullmatch(" ".join(name_words(name))) is not None


def differing(runs: Sequence[Settings]) -> list[Setting]:
    """Each once and without the bookkeeping, with what the script chose ahead of the rest."""
    kept: list[Setting] = []
    for origin, name in configs.names_in(runs):
        if _is_bookkeeping(name):
            continue
        setting = Setting(origin, name, _values(runs, origin, name))
        if any(value and value.text == MASK for value in setting.values):
            continue
        if first := next((first for first in kept if _repeats(setting, first)), None):
            pairs = zip(first.values, setting.values, strict=True)
            first.values = [(b or a) if a in (None, _UNSET) else a for a, b in pairs]
        elif setting.differs:
            kept.append(setting)
    kept = [setting for setting in kept if setting.differs]
    titles = [_last_part(setting.name) for setting in kept]
    for setting, title in zip(kept, titles, strict=True):
        setting.title = title if titles.count(title) == 1 else setting.name
    return kept


def _last_part(name: str) -> str:
    """`optimizer.lr` is the lr, but `model.name` is the model."""
    *path, last = name.strip("-[]").split(".")
    return path[-1] if path and last in _SAYS_LITTLE else last


def labels(settings: Sequence[Setting], names: Sequence[str]) -> list[str]:
    """For each run, given its own name. That is added where the settings leave runs alike."""
    chosen: list[Setting] = []
    kinds = 1
    for setting in settings:
        with_it = len(set(zip(*(s.values for s in (*chosen, setting)), strict=True)))
        if len(chosen) < _IN_A_LABEL and with_it > kinds:
            chosen.append(setting)
            kinds = with_it
    # Where there is room, the script's other choices are named too, although they add no kind.
    chosen += [s for s in settings if s.origin in (CONFIG, ARGUMENT) and s not in chosen]
    chosen = [setting for setting in settings if setting in chosen[:_IN_A_LABEL]]
    texts = [", ".join(filter(None, (_said(s, run) for s in chosen))) for run in range(len(names))]
    uses = Counter(texts)
    return [
        (text if uses[text] == 1 else f"{text} ({name})") if text else name
        for text, name in zip(texts, names, strict=True)
    ]


def _said(setting: Setting, run: int) -> str:
    """A switch is named where it is on."""
    value = setting.values[run]
    if value is None or value == _UNSET:
        return ""
    if setting.origin == ARGUMENT and value in (_ON, _OFF) and _ON in setting.values:
        return setting.title if value == _ON else ""
    return f"{setting.title}={setting.short_text(run)}"
