"""Arguments and environment variables, checked once."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from otel_train.core import extras, messages
from otel_train.core.catalogue import RESERVED_LABELS
from otel_train.core.config import read_config
from otel_train.core.known_secrets import remember_surroundings, without_known

DEFAULT_PORT = 9464
DEFAULT_TRACE_SHARE = 0.001
DEFAULT_KEEP_DAYS = 7.0
MAX_LABELS = 10
# Prometheus and Kubernetes service discovery attach these themselves.
_SCRAPER_LABELS = {"job", "instance", "namespace", "pod", "node", "container", "le", "quantile"}

T = TypeVar("T")
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class ExportSettings:
    exporters: tuple[str, ...] = ("prometheus",)
    host: str = "localhost"
    port: int = DEFAULT_PORT


@dataclass(frozen=True)
class Signals:
    """What a rank has the endpoint send over OTLP, besides metrics."""

    logs: bool = False
    trace_share: float | None = None  # of steps, or None for no traces

    @property
    def names(self) -> list[str]:
        wanted = {"logs": self.logs, "traces": self.trace_share is not None}
        return [name for name, is_wanted in wanted.items() if is_wanted]


@dataclass(frozen=True)
class Settings:
    export: ExportSettings = field(default_factory=ExportSettings)
    signals: Signals = field(default_factory=Signals)
    disabled: bool = False
    disabled_patches: frozenset[str] = frozenset()
    run_id: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    total_steps: int | None = None
    start_step: int | None = None
    loss_reduction: str | None = None
    flops_per_token: float | None = None
    peak_flops: float | None = None
    attention: str = "full"
    linger: float = 35.0
    meter_provider: Any = None
    config: Mapping[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    log_dir: str | None = None
    console: bool = False
    tensorboard: bool = False
    wandb: bool | Mapping[str, Any] = False
    log_every: int = 10
    log_all_ranks: bool = False
    trainer_metrics: bool = True
    layer_stats_every: int | None = None
    abort_after: float | None = None
    allow_ptrace: bool = False
    keep_days: float = DEFAULT_KEEP_DAYS  # in the node's record


def label_text(value: object) -> str:
    """Text that UTF-8 can hold: arguments and file names may carry lone surrogates."""
    return str(value).encode("utf-8", "backslashreplace").decode()


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not value.strip():
        raise ValueError(f"{name} must not be empty")
    return label_text(value)


def whole_number(least: int, most: int = 2**62) -> Check:
    def check(name: str, value: Any) -> int:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not float(value).is_integer():
            raise (ValueError if is_number else TypeError)(
                f"{name} must be a whole number, not {value!r}"
            )
        if not least <= value <= most:
            bound = f"at least {least}" if value < least else f"at most {most}"
            raise ValueError(f"{name} must be {bound}, not {value!r}")
        return int(value)

    return check


def _amount(*, zero: bool) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        amount = float(value)
        if not math.isfinite(amount) or amount < 0 or (amount == 0 and not zero):
            bound = "0 or more" if zero else "above 0"
            raise ValueError(f"{name} must be finite and {bound}, not {value!r}")
        return amount

    return check


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return value

    return check


def _labels(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, not {type(value).__name__}")
    if len(value) > MAX_LABELS:
        raise ValueError(f"{name} may hold {MAX_LABELS} labels, not {len(value)}")
    for key, text in value.items():
        # The exporter folds runs of underscores, which could merge two names into one.
        if not isinstance(key, str) or not re.fullmatch(r"(?!.*__)[A-Za-z]\w*", key, re.ASCII):
            raise ValueError(
                f"{name}: {key!r} is no label name. Start with a letter, "
                "and use letters, digits and single underscores"
            )
        if key in RESERVED_LABELS or key in _SCRAPER_LABELS:
            raise ValueError(f"{name}: {key!r} is reserved for otel-train or Prometheus")
        if not isinstance(text, str | numbers.Real):
            raise TypeError(f"{name}: the value of {key!r} must be a string or a number")
    return {key: without_known(label_text(text)) for key, text in value.items()}


def _meter_provider(name: str, value: Any) -> Any:
    if not callable(getattr(value, "get_meter", None)):
        raise TypeError(f"{name} must be a MeterProvider, not {type(value).__name__}")
    return value


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _tags(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be strings, not {type(value).__name__}")
    tags = (
        [value]
        if isinstance(value, str)
        else sorted(value, key=str)
        if isinstance(value, Set)
        else value
    )
    return tuple(dict.fromkeys(without_known(_text(f"each of {name}", tag)) for tag in tags))


def _folder(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {type(value).__name__}")
    path = os.fsdecode(value)
    if not path.strip() or "\0" in path or "://" in path:
        raise ValueError(f"{name} must be a folder on a mounted file system, not {path!r}")
    return os.path.expanduser(path)


def _tensorboard(name: str, value: Any) -> bool:
    if wanted := _switch(name, value):
        extras.require("tensorboard", name)
    return wanted


def _wandb(name: str, value: Any) -> bool | dict[str, Any]:
    if not isinstance(value, bool | Mapping):
        raise TypeError(
            f"{name} must be True or a mapping of wandb.init's arguments, not {value!r}"
        )
    if value is not False:
        extras.require("wandb", name)
    return value if isinstance(value, bool) else dict(value)


def _truth(text: str) -> bool | str:
    words = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    return words.get(text.lower(), text)


def _number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def _flag(name: str, value: str) -> bool:
    return bool(_one_of("true", "false")(name, value.lower()) == "true")


def _exporters(name: str, value: str) -> tuple[str, ...]:
    check = _one_of("prometheus", "otlp", "none")
    names = {check(name, part.strip().lower()) for part in value.split(",") if part.strip()}
    return () if "none" in names else tuple(sorted(names))


def _share(name: str, value: Any) -> float:
    if not isinstance(value, float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return value


check_port = whole_number(0, 65535)

# Keyword -> its check, and how its OTEL_TRAIN_ variable is parsed if it has one.
_KEYWORDS: dict[str, tuple[Check, Callable[[str], Any] | None]] = {
    "config": (read_config, None),  # first, since labels and tags may repeat its secrets
    "run_id": (_text, str),
    "labels": (_labels, None),
    "total_steps": (whole_number(1), _number),
    "start_step": (whole_number(0), _number),
    "loss_reduction": (_one_of("mean", "sum"), str.lower),
    "flops_per_token": (_amount(zero=False), _number),
    "peak_flops": (_amount(zero=False), _number),
    "attention": (_one_of("full", "causal"), str.lower),
    "linger": (_amount(zero=True), _number),
    "meter_provider": (_meter_provider, None),
    "tags": (_tags, lambda text: [tag.strip() for tag in text.split(",") if tag.strip()]),
    "log_dir": (_folder, str),
    "console": (_switch, _truth),
    "tensorboard": (_tensorboard, _truth),
    "wandb": (_wandb, _truth),
    "log_every": (whole_number(1), _number),
    "log_all_ranks": (_switch, _truth),
    "trainer_metrics": (_switch, _truth),
    "layer_stats_every": (whole_number(1), _number),
    "abort_after": (_amount(zero=False), _number),
}


def variable(name: str, check: Check, parse: Callable[[str], Any], default: T) -> T:
    """An environment variable's value. A malformed one costs a warning and gives the default."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    try:
        try:
            parsed = parse(text)
        except ValueError:
            parsed = text
        value: T = check("it", parsed)
    except (TypeError, ValueError, OverflowError, ImportError) as error:
        messages.warn(f"ignoring {name}: {error}")
        return default
    return value


def disabled_patches() -> frozenset[str]:
    names = os.environ.get("OTEL_TRAIN_DISABLE", "").lower().split(",")
    return frozenset(filter(None, map(str.strip, names)))


def read_export_settings(port: Any = None, *, own_provider: bool = False) -> ExportSettings:
    default = ExportSettings()
    exporters = variable("OTEL_METRICS_EXPORTER", _exporters, str, default.exporters)
    if own_provider:
        exporters = () if port is None else ("prometheus",)
    if port is None:
        port = variable("OTEL_EXPORTER_PROMETHEUS_PORT", check_port, _number, default.port)
    host = variable("OTEL_EXPORTER_PROMETHEUS_HOST", _text, str, default.host)
    return ExportSettings(exporters, host, check_port("port", port))


def _read_signals() -> Signals:
    def is_wanted(signal: str) -> bool:
        """Other exporters may be named for the script's own SDK."""
        names = os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().replace(",", " ").split()
        return "otlp" in names and "none" not in names

    share = None
    if is_wanted("TRACES"):
        share = variable("OTEL_TRACES_SAMPLER_ARG", _share, float, DEFAULT_TRACE_SHARE)
    return Signals(is_wanted("LOGS"), share)


def read_settings(port: Any = None, **arguments: Any) -> Settings:
    """Check `instrument`'s keywords, and fill those left out from the environment."""
    values: dict[str, Any] = {}
    remember_surroundings()  # before the script can take one out of the environment
    for name, (check, parse) in _KEYWORDS.items():
        if arguments.get(name) is not None:
            values[name] = check(name, arguments[name])
        elif parse is not None:
            values[name] = variable(f"OTEL_TRAIN_{name.upper()}", check, parse, None)
    return Settings(
        export=read_export_settings(port, own_provider="meter_provider" in values),
        signals=_read_signals(),
        disabled=variable("OTEL_SDK_DISABLED", _flag, str, False),
        disabled_patches=disabled_patches(),
        allow_ptrace=variable("OTEL_TRAIN_ALLOW_PTRACE", _switch, _truth, False),
        keep_days=variable("OTEL_TRAIN_KEEP_DAYS", _amount(zero=True), _number, DEFAULT_KEEP_DAYS),
        **{name: value for name, value in values.items() if value is not None},
    )


def otlp_package(signal: str) -> str:
    """The package of the OTLP exporters for the protocol that the environment gives a signal."""
    check, protocol = _one_of("http/protobuf", "grpc"), "http/protobuf"
    for name in ("OTEL_EXPORTER_OTLP_PROTOCOL", f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL"):
        protocol = variable(name, check, str.lower, protocol)
    return f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}"
