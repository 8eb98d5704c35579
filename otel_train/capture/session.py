"""Puts the capture's parts together around one model."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter, sleep
from typing import Any

import torch
from torch import nn

from otel_train import launch
from otel_train.capture import model as structure
from otel_train.capture import private
from otel_train.capture.drafts import Draft
from otel_train.capture.entries import autocast_dtype
from otel_train.capture.flops.ledger import Call, Ledger
from otel_train.capture.forwards import Forwards
from otel_train.capture.garbage import GarbageClock
from otel_train.capture.gradients import Norms, watch_scalers
from otel_train.capture.graphs import Graphs
from otel_train.capture.layout import meshes
from otel_train.capture.layout.discovery import Discovery
from otel_train.capture.layout.given import read_parallel
from otel_train.capture.losses import Losses
from otel_train.capture.memory import Memory
from otel_train.capture.ownership import Ownership
from otel_train.capture.parts import Parts
from otel_train.capture.patches import Patches
from otel_train.capture.pauses import Pauses
from otel_train.capture.peak import PeakFinder
from otel_train.capture.pipelines import Pipelines
from otel_train.capture.reader import Reader
from otel_train.capture.recorder import Recorder
from otel_train.capture.shares import Accountant
from otel_train.capture.steps import Steps
from otel_train.capture.trainers import deepspeed, megatron, nanotron, torchtitan
from otel_train.capture.trainers.progress import Trainers
from otel_train.capture.values import Values
from otel_train.capture.waits import Waits
from otel_train.faults import Faults
from otel_train.records import Facts, Layout, Progress, Record
from otel_train.settings import Settings

_LAST_VALUES_SECONDS = 1.0


def read_model(model: Any) -> list[nn.Module]:
    """`instrument`'s first argument as a list of modules."""
    given = list(model) if isinstance(model, list | tuple) else [model]
    modules = [m.submod if structure.is_a(m, "_PipelineStageBase") else m for m in given]
    for module in modules or [model]:
        if not isinstance(module, nn.Module):
            kind = (
                f"the class {module.__name__}"
                if isinstance(module, type)
                else type(module).__name__
            )
            raise TypeError(f"model must be a torch.nn.Module or a list of them, not {kind}")
    return list(dict.fromkeys(modules))


def read_layout(parallel: Any) -> Layout | None:
    if parallel is None:
        return None
    return read_parallel(parallel, launch.placement(meshes.world()).world_size)


class Session:
    def __init__(
        self, modules: list[nn.Module], layout: Layout | None, settings: Settings, faults: Faults
    ) -> None:
        models = [structure.unwrap(module) for module in modules]
        facts = Facts(
            placement=launch.placement(meshes.world()),
            model=structure.name_of(models[0]),
            torch_version=str(torch.__version__),
            step_offset=settings.start_step or 0,
            target_steps=settings.total_steps,
        )
        self.recorder = recorder = Recorder(facts, faults)
        self.patches = patches = Patches(faults)
        self._faults = faults
        self._ownership = ownership = Ownership(modules)
        self._peaks = PeakFinder(settings.peak_flops, faults)
        self._ledger = ledger = Ledger(recorder, enabled=settings.flops_per_token is None)
        self._dtype: torch.dtype | None = None
        self._device: torch.device | None = None
        self._device_type = ""
        self.reader = Reader(recorder, Accountant(settings, faults, self._peaks), self._is_training)
        self.values = Values(recorder)
        self.memory = Memory(patches)
        self._forwards = forwards = Forwards(recorder, patches, ledger)
        self._losses = losses = Losses(recorder, patches, forwards)
        self.steps = Steps(recorder, patches, losses, ownership)
        self.pauses = Pauses(recorder, patches)
        self._discovery = Discovery(
            recorder, ownership.surroundings, layout, settings.loss_reduction
        )
        watch_scalers(recorder, patches, losses, self.steps)
        norms = Norms(recorder, patches, ownership, losses)

        self._trainers = Trainers(recorder, patches, settings)
        parts = Parts(recorder, patches, ownership, forwards, losses, self.steps, norms)
        self._waits = Waits(parts, self._discovery)
        Graphs(parts)
        self._garbage = GarbageClock(patches)
        Pipelines(parts, self.pauses, self._discovery, settings.loss_reduction)
        for trainer in (deepspeed, megatron, nanotron, torchtitan):
            trainer.watch(parts)

        self._survey = patches.guard(self._survey_model)
        self._settle = patches.guard(self._discovery.settle)
        self._settle_early = patches.guard(self._discovery.settle_early)
        ledger.on_trainable_change = self._survey
        forwards.on_begin = patches.guard(self._before_forward)
        forwards.on_end = self.memory.after_forward
        losses.on_backward_end.insert(0, self._after_first_backward)
        self._end_first_step = patches.guard(self._first_step)
        recorder.on_step_end += [patches.guard(ledger.settle, "flops"), self._end_first_step]
        recorder.on_mail.update(
            log=self.values.log, record=self.values.record, step=lambda _: self.steps.step_by_hand()
        )
        if settings.disabled:
            return
        embedded = [bool(structure.token_embeddings(model)) for model in models]
        for index, model in enumerate(models):
            with faults.shield("capture", f"hooking {type(model).__name__}"):
                forwards.entries.add(model, first=index == embedded.index(any(embedded)))
        self._survey()
        self._settle_early()
        if private.missing:
            names = ", ".join(private.missing)
            faults.unknown("torch", f"This torch lacks {names}, so some numbers may be absent.")

    def is_for(self, modules: list[nn.Module]) -> bool:
        def cores(models: list[nn.Module]) -> set[int]:
            return {id(structure.adapted(model) or model) for model in models}

        return cores(list(map(structure.unwrap, modules))) == cores(self._ownership.models())

    def post(self, kind: str, values: Any, *others: Any) -> bool:
        """For a method of Run that Dynamo is tracing. False if it is not being traced."""
        if not torch.compiler.is_dynamo_compiling():
            return False
        if self._faults.active:
            kept = {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in values.items()}
            self.recorder.mailbox.post(kind, kept, *others)
        return True

    def resume(self, global_step: int, restarts: int) -> None:
        recorder, self._trainers.sets_step = self.recorder, False
        placement = replace(recorder.facts.placement, restarts=restarts)
        recorder.learn(step_offset=global_step - recorder.steps, placement=placement)

    def trains(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(self._ownership.owns(p) for g in optimizer.param_groups for p in g["params"][:1])

    @property
    def has_run(self) -> bool:
        return self.recorder.steps > 0 or any(entry.called for entry in self._forwards.entries.all)

    def _is_training(self) -> bool:
        return any(model.training for model in self._ownership.models())

    def _survey_model(self) -> None:
        models, layout = self._ownership.models(), self.recorder.facts.layout
        total, trainable = structure.count_parameters(
            self._ownership.wrapped_models(), layout.tp.size if layout else 1
        )
        self.recorder.learn(parameters=total, trainable_parameters=trainable)
        parameters = [p for model in models for p in model.parameters()]
        floats = (p for p in parameters if p.is_floating_point() and not nn.parameter.is_lazy(p))
        self._dtype = getattr(max(floats, key=torch.Tensor.numel, default=None), "dtype", None)
        self._peaks.device_count = len({p.device for p in parameters if p.is_cuda}) or 1
        if any(isinstance(model, nn.DataParallel) for model in models):
            self._peaks.device_count = len(models[0].device_ids) or 1  # type: ignore[arg-type]

    def _before_forward(self, call: Call) -> None:
        if self._trainers.expected:
            self._trainers.look()
        if not self.recorder.steps:
            assert call.inputs is not None
            self._ownership.note_callers()
            if not self.recorder.facts.layout_settled and call.forward.lead is call.entry:
                self._settle_early()
            # With parameters offloaded to the host, only the inputs show the device.
            self._use_device([t.device for t in call.inputs.tensors if isinstance(t, torch.Tensor)])
        kind, timer = self._device_type, self.recorder.backlog.timer
        if timer is not None and self.recorder.captured is None:
            timer.training_stream = timer.device.stream()
        autocast = None if call.traced else autocast_dtype(kind)
        call.forward.dtype = autocast or call.forward.dtype or self._dtype

    def _first_devices(self) -> list[torch.device]:
        firsts = (itertools.islice(model.parameters(), 1) for model in self._ownership.models())
        return [parameter.device for parameter in itertools.chain(*firsts)]

    def _use_device(self, others: list[torch.device]) -> None:
        devices = [*self._first_devices(), *others]
        device = next(
            (d for d in devices if d.type not in ("cpu", "meta")), next(iter(devices), None)
        )
        if device is None or device == self._device or self.recorder.captured is not None:
            return
        self._device, self._device_type = device, device.type
        reader = self.recorder.backlog.timer = self.recorder.backlog.reader(device)
        self.memory.device = opened = reader.device if reader else None
        name, uuid = (opened.name, opened.uuid) if opened else (device.type, None)
        self.recorder.learn(device=name, gpu_uuid=uuid)
        if opened is not None:
            self._waits.follow_streams()

    def _after_first_backward(self) -> None:
        hooks = self._losses.on_backward_end
        self._losses.on_backward_end = [h for h in hooks if h != self._after_first_backward]
        self._settle()

    def _first_step(self, draft: Draft) -> None:
        hooks = self.recorder.on_step_end
        self.recorder.on_step_end = [hook for hook in hooks if hook is not self._end_first_step]
        self._settle()
        self._survey()
        self._use_device([])
        self._ledger.check_parts(self._forwards.entries.all, draft)

    def look_around(self, *, final: bool = False) -> None:
        """From the background thread: what must be seen even while no hook runs."""
        if not self.recorder.sighted and not self.recorder.steps:
            self._discovery.locate()
            with contextlib.suppress(Exception):  # the script may be changing the model just now
                self._discovery.settle_early()
        if self.memory.device is None and not self.recorder.steps:
            self.memory.adopt(self._first_devices())
        self.memory.while_idle(final=final)

    def progress(self, now: float) -> Progress:
        counts = {"collectives": self._waits.collectives(), "gc_seconds": self._garbage.seconds}
        return replace(self.reader.progress(now), **counts)  # type: ignore[arg-type]

    def records(self, *, patient: bool) -> Iterator[Record]:
        yield from self.reader.records(patient=patient)
        for _ in range(len(self.memory.records)):
            yield self.memory.records.popleft()

    def catch_up(self, final: bool = False) -> None:
        """Take in what has arrived. Only the training thread may ask the device."""
        recorder = self.recorder
        if recorder.on_training_thread():
            recorder.read_mail()
            deadline = perf_counter() + _LAST_VALUES_SECONDS
            while not recorder.backlog.poll() and final and perf_counter() < deadline:
                sleep(0.002)
        if final:
            recorder.backlog.give_up()
