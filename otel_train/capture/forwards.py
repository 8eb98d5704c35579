"""Follows each forward, and works out its tokens and FLOPs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from otel_train.capture import private, tokens
from otel_train.capture.batches import Inputs
from otel_train.capture.drafts import Activity, Draft, Forward
from otel_train.capture.entries import Entries, Entry, Listener, autocast_dtype
from otel_train.capture.flops.ledger import Call, Ledger
from otel_train.capture.flops.watch import COMPILED
from otel_train.capture.patches import Args, Kwargs, Patches
from otel_train.capture.reach import Reach
from otel_train.capture.recorder import Recorder
from otel_train.capture.routines import MAX_ROUTINES, Routine, signature

FORWARDS_BEFORE_WARNING = 200
_MAX_OTHER_LOOKUPS = 4096


class Forwards:
    def __init__(self, recorder: Recorder, patches: Patches, ledger: Ledger) -> None:
        self._recorder = recorder
        self._ledger = ledger
        guard = patches.guard
        listener = Listener(guard(self._enter), guard(self._leave), guard(self._embed))
        self.entries = Entries(patches, recorder.mailbox, listener)
        self._reach = Reach(recorder, patches, lambda f: ledger.bypassed(f, self.entries.all[0]))
        self._begin_count = guard(ledger.begin, "flops")
        self._follow_count = guard(ledger.follow, "flops")
        self._end_count = guard(ledger.end, "flops")
        # Called as each training forward begins, and as it ends.
        self.on_begin: Callable[[Call], object] = lambda _: None
        self.on_end: Callable[[], object] = lambda: None
        # Each may know the tokens of a later pipeline stage, which is given no ids.
        self.stage_shapes: list[Callable[[Entry, Inputs], tokens.Shape | None]] = []
        self._call: Call | None = None
        self._resume: Activity | None = None
        self._round: Forward | None = None
        self._begun = 0
        # Set while a pipeline schedule runs forwards only to learn their shapes.
        self.muted = False
        recorder.on_mail.update(
            enter=self._mail_enter, leave=self._mail_leave, embed=self._embedded
        )
        recorder.on_step_end.append(guard(self._end_step))
        patches.on_undo(self._abandon)

    def _ignored(self) -> bool:
        """Recomputation, or tracing of some kind, whose tensors are not a batch."""
        return (
            private.in_backward()
            or self.muted
            or self._ledger.busy
            or is_compiling()
            or private.jit_is_tracing()
            or private.in_functorch()
        )

    def _enter(self, entry: Entry, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        recorder, call = self._recorder, self._call
        if call is not None and call.entry is not entry:
            return
        if module is not entry.module():
            return
        if self._ignored():
            # Gradient caching runs the model inside a backward, which that shows to be ours.
            if entry.whole and private.in_backward() and torch.is_grad_enabled():
                self._reach.arrive()
            return
        grad = torch.is_grad_enabled() or private.in_custom_function()
        if grad:
            recorder.thread = get_ident()
        elif not recorder.on_training_thread():
            return
        if call is not None:  # it was interrupted, and its second hook never ran
            self._abandon()
        recorder.read_mail()
        model = entry.model()
        training = module.training if entry.whole or model is None else model.training
        key = None
        if entry.whole and training and grad and recorder.steps and self._round is None:
            key = signature(args, kwargs)
            if (routine := entry.routines.get(key)) and self._repeat(entry, routine, args, kwargs):
                return
        self._open(entry, training, grad, args, kwargs, traced=False).signature = key

    def _repeat(self, entry: Entry, routine: Routine, args: Args, kwargs: Kwargs) -> bool:
        """The short way through `_open`, for a call like an earlier one."""
        call = Call(entry, forward := Forward(entry, True, True), True, False)
        self.on_begin(call)
        routine.uses_left -= 1
        if routine.uses_left < 0 or forward.dtype is not routine.dtype_outside:
            return False
        if not self._follow_count(call, routine.precedent):
            return False
        call.args, call.kwargs, call.routine, forward.lookups = args, kwargs, routine, None
        self._call = call
        self._resume = self._recorder.switch(forward)
        return True

    def _mail_enter(self, index: int, training: bool, args: list[Any], kwargs: Kwargs) -> None:
        if self._call is None:
            self._open(self.entries.all[index], training, True, tuple(args), kwargs, traced=True)

    def _open(
        self, entry: Entry, training: bool, grad: bool, args: Args, kwargs: Kwargs, *, traced: bool
    ) -> Call:
        # Hooks that Dynamo has traced must stay, or their going would recompile.
        if not traced and (entry.whole or grad):
            self.entries.note_call(entry)
        forward = self._round
        handed: Sequence[tokens.Shape] = ()
        if forward is not None and forward.lookups and entry.has_embedding and not entry.is_lookup:
            # The script looked the embeddings up itself, to hand them to the model.
            handed, forward.lookups, forward.superseded, forward = forward.lookups, None, True, None
        if entry.whole or forward is None or forward.lead is entry or forward.training != training:
            forward = self._begin(entry, training, grad)
        if not entry.is_lookup:
            forward.lookups = None
        self._round = None if entry.whole else forward
        self._call = call = Call(entry, forward, grad, traced)
        call.other_lookups = tuple(handed)
        if not traced:
            self._resume = self._recorder.switch(forward)
        # A frozen part that the script runs without gradients is still the step's work.
        if grad or (training and not entry.whole and not forward.generating):
            entry.called = True
            call.args, call.kwargs = args, kwargs
            call.inputs = Inputs(entry.names, args, kwargs)
            self.on_begin(call)
            call.dtype_outside = forward.dtype
            self._begin_count(call)
        return call

    def _begin(self, lead: Entry | None, training: bool, grad: bool) -> Forward:
        forward = Forward(lead, training, grad)
        if not grad:
            forward.generating = any(f.f_code.co_name == "generate" for f in private.frames())
        elif training and not self._recorder.steps:
            self._begun += 1
            if self._begun == FORWARDS_BEFORE_WARNING:
                self._recorder.faults.warn_once(
                    "no steps",
                    f"{self._begun} training forwards have run and no optimizer step was seen. "
                    "Call run.step() after each update of the model.",
                )
        return forward

    def _embed(self, first: bool, module: nn.Module, args: Args, output: Any) -> None:
        call = self._call
        if call is not None and (routine := call.routine) and self._recorder.on_training_thread():
            made = len(call.embedded)
            is_due = made < len(routine.looked_up) and type(output) is Tensor
            if is_due and output.shape == routine.looked_up[made] and torch.is_grad_enabled():
                call.embedded.append(routine.embedded[made])
                call.forward.dtype = routine.dtype
                return
        if not isinstance(output, Tensor) or self._ignored():
            return
        if not self._recorder.on_training_thread():
            return
        ids = args[0] if args and isinstance(args[0], Tensor) else None
        shape = tuple(output.shape[:-1] if ids is None else ids.shape)
        dtype = autocast_dtype(output.device.type) or output.dtype
        self._recorder.read_mail()
        if (call := self._call) is not None:
            if torch.is_grad_enabled() or private.in_custom_function() or not call.grad:
                self._embedded(shape, dtype)
                call.looked_up += (output.shape,) if call.signature else ()
            elif len(call.other_lookups) < _MAX_OTHER_LOOKUPS:
                # A teacher's, unless the model's only embedding is a frozen one.
                call.other_lookups += (shape,)
        elif first and torch.is_grad_enabled():
            # The script reached past every hooked module. Its tokens can still be counted.
            forward = self._round = self._begin(None, module.training, True)
            tokens.add_tokens(forward, [shape], batch_first=True)
            forward.dtype, forward.lookups = dtype, [shape]
            self._reach.await_backward(forward, output)

    def _embedded(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if self._call is not None:
            self._call.embedded.append(shape)
            forward = self._call.forward
            forward.dtype = dtype
            if forward.lookups is not None and forward.lead is not None:
                forward.lookups = [*forward.lookups, shape]

    def _leave(self, entry: Entry, module: nn.Module, output: Any) -> None:
        recorder = self._recorder
        if recorder.mailbox.latest is not recorder.mailbox.empty and not self._ignored():
            recorder.read_mail()
        call = self._call
        if call is None or call.entry is not entry or module is not entry.module():
            return
        if self._ignored() or not recorder.on_training_thread():
            return
        try:
            # A forward that raised has None for its output, and its error is being handled.
            if output is not None or sys.exc_info()[1] is None:
                if call.routine is None or not self._finish_routine(call, call.routine):
                    self._finish(call, output)
                if call.grad:
                    self._reach.await_backward(call.forward, output)
        finally:
            self._abandon()
        if call.grad:
            self.on_end()

    def _mail_leave(self, index: int) -> None:
        call = self._call
        if call is not None and call.entry is self.entries.all[index]:
            try:
                self._finish(call, None)
                self._reach.presume(call.forward)
            finally:
                self._abandon()
            self.on_end()

    def _abandon(self) -> None:
        call, resume, self._call, self._resume = self._call, self._resume, None, None
        if call is not None and call.watch is not None:
            call.watch.stop()
        if resume is not None:
            self._recorder.switch(resume)

    def _finish_routine(self, call: Call, routine: Routine) -> bool:
        """False if the call has gone another way than its routine."""
        is_alike = call.embedded == routine.embedded and not call.other_lookups
        if is_alike:
            routine.fill(call.forward)
        if not (is_alike and routine.has_one_tensor):
            call.inputs = inputs = Inputs(call.entry.names, call.args, call.kwargs or {})
            if is_alike and routine.shapes:
                self._count_values(call, inputs, routine.shapes)
        return is_alike

    def _count_values(self, call: Call, inputs: Inputs, shapes: list[tokens.Shape]) -> None:
        # Counting takes a few small kernels, which must not become part of the script's graph.
        if len(inputs.tensors) > 1 and self._recorder.captured is None:
            stage = self._recorder.stage
            tokens.add_masks(call.forward, inputs, shapes, stage)
            tokens.add_documents(call.forward, inputs, self._ledger.windows(call.entry), stage)

    def _finish(self, call: Call, output: Any) -> None:
        entry, forward, inputs = call.entry, call.forward, call.inputs
        if inputs is None:
            return
        if call.watch is not None:
            call.watch.finish(output)
        call.output_size = output.numel() if isinstance(output, Tensor) else None
        shapes = call.shapes = self._token_shapes(call, inputs)
        leading = shapes[0] if shapes else inputs.leading_sizes()
        if entry.batch_first is None and call.watch is not None:
            entry.batch_first = call.watch.counter.is_batch_first(leading)
        if call.grad or forward.tokens is None:
            if call.grad and not forward.grad:
                forward.grad, forward.tokens = True, None  # those were a teacher's tokens
            tokens.add_tokens(forward, shapes, batch_first=entry.batch_first)
        if shapes and call.grad:
            self._count_values(call, inputs, shapes)
        if forward.tokens is None and forward.samples is None:
            forward.samples = tokens.samples_without_tokens(entry, inputs, call.args)
        self._end_count(call)
        if call.signature and not call.other_lookups and (known := self._ledger.precedent(call)):
            if len(entry.routines) >= MAX_ROUTINES:
                entry.routines.clear()
            entry.routines[call.signature] = Routine(call, inputs, known)

    def _token_shapes(self, call: Call, inputs: Inputs) -> list[tokens.Shape]:
        entry = call.entry
        if not entry.whole and not entry.has_embedding:
            return []
        if entry.is_stage or not call.embedded:
            for find in self.stage_shapes:
                if (shape := find(entry, inputs)) is not None:
                    return [shape]
        return tokens.token_shapes(entry, inputs, call.embedded or [*call.other_lookups])

    def lose_sight(self) -> None:
        """A graph is replayed, whose products a forward that is being watched will not show."""
        if self._call is not None and self._call.watch is not None:
            self._call.watch.counter.failure = COMPILED

    def before_backward(self) -> None:
        self._round = None
        if private.compiled_autograd_is_on():  # which would trace the hooks, or fail on them
            self._ledger.unhook()
            self._reach.unhook()
        if self._reach.presumed:
            self._reach.count_presumed()

    def _end_step(self, draft: Draft) -> None:
        if self._call is not None and not private.in_backward():
            self._abandon()
        if self._reach.presumed or self._round is not None:
            self.before_backward()
        self._reach.hooks.clear()
