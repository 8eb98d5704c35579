"""Lightning's Trainer and Fabric, under both of the names that they are published by."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, path_saver, trainer_loop

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINERS = tuple(f"{package}.trainer.trainer" for package in _PACKAGES)
_LOGGING = tuple(f"{p}.trainer.connectors.logger_connector.logger_connector" for p in _PACKAGES)
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")
# The arguments of its Trainer that it keeps under their own names.
_SETTINGS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "precision", "num_nodes"),
    *("num_devices", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("limit_train_batches", "limit_val_batches", "overfit_batches", "val_check_interval"),
    *("check_val_every_n_epoch", "log_every_n_steps", "reload_dataloaders_every_n_epochs"),
)


def _settings(trainer: Any) -> dict[str, Any]:
    """With what the module and the data module have kept by `save_hyperparameters`."""
    settings = {name: getattr(trainer, name, None) for name in _SETTINGS}
    settings["strategy"] = type(trainer.strategy).__name__
    settings["callbacks"] = [type(callback).__name__ for callback in trainer.callbacks]
    for name, holder in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
        if hyperparameters := getattr(holder, "hparams", None):
            settings[name] = hyperparameters
    return settings


def _total_steps(trainer: Any) -> Any:
    """Its estimate takes one step for each batch, which manual optimization need not keep to."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return trainer.estimated_stepping_batches if is_automatic else trainer.max_steps


def _report(report: Reporter, metrics: Any, model: Any = None) -> None:
    # A metric named `step` only tells the loggers where to plot the others.
    if metrics:
        report.metrics({name: value for name, value in metrics.items() if name != "step"}, model)


def _before_log(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    """Lightning comes here at its own pace, even with no logger, and has reduced them already."""
    _report(report, argument(args, kwargs, 1, "metrics"), args[0].trainer.lightning_module)


def _before_batch_end(report: Reporter, args: Args, kwargs: Kwargs) -> Any:
    """An epoch may be shorter than `log_every_n_steps`, so its last batch is read as well."""
    connector = args[0]
    trainer = connector.trainer
    is_last = trainer.is_last_batch or trainer.global_step == trainer.max_steps
    if trainer.training and is_last and not connector.should_update_logs:
        # Not the property `logged_metrics`, which may run a collective or wait for the device.
        return connector, dict(connector._logged_metrics)
    return None


def _after_batch_end(report: Reporter, begun: Any, result: Any) -> None:
    if begun is not None and result is not RAISED:
        connector, earlier = begun
        new = {n: v for n, v in connector._logged_metrics.items() if v is not earlier.get(n)}
        _report(report, new, connector.trainer.lightning_module)


def _before_fabric_log(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    _report(report, argument(args, kwargs, 1, "metrics"))


def _logging(module: str) -> Iterator[Wrap]:
    gives = "metrics from Lightning's Trainer at its logging steps"
    yield Wrap(module, "_LoggerConnector.log_metrics", _before_log, gives=gives)
    gives = "metrics from Lightning's Trainer at an epoch's last batch"
    callbacks = _before_batch_end, _after_batch_end
    yield Wrap(module, "_LoggerConnector.on_batch_end", *callbacks, gives=gives)


LIBRARY = Library(
    Patch(
        "lightning",
        "checkpoint time from Lightning, or step, target and metrics from its Trainer",
        (
            *(path_saver(module, "Trainer.save_checkpoint", 1, "filepath") for module in _TRAINERS),
            *(trainer_loop(module, "Trainer.fit") for module in _TRAINERS),
            *(path_saver(module, "Fabric.save", 1, "path") for module in _FABRICS),
            *(wrap for module in _LOGGING for wrap in _logging(module)),
            *(
                Wrap(m, "Fabric.log_dict", _before_fabric_log, gives="metrics from Fabric")
                for m in _FABRICS
            ),
        ),
        Reporter,
        only_with="lightning_utilities",
    ),
    trainers=tuple(
        Trainer(m, "fit", attrgetter("global_step"), _total_steps, settings=_settings)
        for m in _TRAINERS
    ),
    wrappers={"_FabricModule": "_original_module"},
    live_attributes=("_trainer", "_fabric"),
    versions=Versions("lightning", "2.2", "2.6", ("pytorch-lightning", "lightning-fabric")),
)
