"""The two ways to count a call whose products could not be watched: a twin, and a formula."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from otel_train.core.work import Precision, Uncountable
from otel_train.probe.analysis import contents, precision, structure
from otel_train.probe.analysis.batches import Inputs, is_integral
from otel_train.probe.analysis.flops import fake_run
from otel_train.probe.analysis.flops.counter import Counter
from otel_train.probe.analysis.flops.fit import Sizes
from otel_train.probe.analysis.flops.formula import Formula
from otel_train.probe.analysis.flops.regions import Region
from otel_train.probe.analysis.flops.tallies import Batch
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.analysis.tokens import Shape
from otel_train.probe.forwards.calls import Call
from otel_train.probe.recorder import Recorder

OWN_MASK = "its flex_attention is given a BlockMask that is not among the model's arguments"


class EndedCall:
    """A call that has just ended, with all that its thread needs to count it afterwards."""

    def __init__(
        self,
        call: Call,
        module: nn.Module,
        inputs: Inputs,
        shapes: list[Shape],
        length: int | None,
        output: Any,
        recorder: Recorder,
        ownership: Ownership,
    ) -> None:
        self.call, self.module, self.inputs, self.shapes = call, module, inputs, shapes
        self.sizes: Sizes = (*inputs.sizes, *(size for shape in shapes for size in shape))
        tokens = sum(map(math.prod, shapes)) if shapes else None
        self.batch = Batch(tokens, length, contents.names_documents(inputs))
        self.is_known = structure.is_from_a_known_library(module)
        # What a watch or a twin saw of it, even if that gave no count.
        self.seen: Counter | None = None if call.watch is None else call.watch.counter
        self._recorder, self._ownership = recorder, ownership
        self._output_size = output.numel() if isinstance(output, Tensor) else None

    def has_unread_mask(self) -> bool:
        """The libraries that we know make their masks from the windows and documents we read."""
        return self.seen is not None and self.seen.has_own_mask and not self.is_known

    def run_twin(self) -> fake_run.Found:
        call, batch = self.call, spread(self.batch, self._recorder)
        if (call.hooked.sequence_shards or 1) > 1:
            raise Uncountable("it is given only a part of each sequence")
        try:
            with self._muted():
                found = fake_run.count(self.module, call.args, call.kwargs, batch, self._setting())
        except fake_run.Failed as failed:
            self.seen = failed.counter
            raise
        self.seen = found.counter
        if self.has_unread_mask():
            raise Uncountable(OWN_MASK)
        return found

    def runs_no_product(self, region: Region) -> bool:
        with self._muted():
            return fake_run.runs_no_product(region, self._setting())

    @contextmanager
    def _muted(self) -> Iterator[None]:
        """A run on fake tensors may reach live modules, whose hooks must then do nothing."""
        state = self._recorder.threads.state
        muted, state.muted = state.muted, True
        try:
            yield
        finally:
            state.muted = muted

    def _setting(self) -> fake_run.Setting:
        clock = self._recorder.device_clock
        return fake_run.Setting(
            device=clock.device.place if clock else None,
            grad=self.call.grad,
            autocast=_autocast(self.call, self.module),
            cast=precision.cast_by_fsdp(self._ownership.surroundings()),
        )

    def make_formula(self) -> Formula:
        hooked, inputs, tokens = self.call.hooked, self.inputs, self.batch.tokens
        if len(self.shapes) != 1 or not tokens or not self.call.grad:
            raise Uncountable("it has no single token input")
        self._check_what_was_seen(tokens)
        layout = self._recorder.facts.current.layout
        kernels = [t for t in self.seen.tallies if t.is_per_key] if self.seen else []
        return Formula(
            self.module,
            is_stage=hooked.is_stage or (layout is not None and layout.pp.size > 1),
            output_width=self._output_size and self._output_size // tokens,
            input_needs_grad=(hooked.is_stage and not hooked.has_embedding)
            or any(t.requires_grad and not is_integral(t) for t in inputs.tensors),
            windows=[tally.term.window for tally in kernels[::2]],  # each kernel has two products
            inputs=inputs,
        )

    def _check_what_was_seen(self, tokens: int) -> None:
        """The formula takes each token through each layer once, and has it attend to its row."""
        if (seen := self.seen) is None:
            return
        if seen.unknown_kernels.hides_attention():
            raise Uncountable("it is not known how far that attends")
        if self.is_known:
            return
        if seen.branches_on_data and not any(map(structure.holds_experts, self.module.modules())):
            raise Uncountable("its way through its code may change from call to call")
        if seen.has_own_mask:
            raise Uncountable(OWN_MASK)
        if (seen.first_rows or 0) > tokens:
            raise Uncountable("its layers run more positions than it is given tokens")
        is_packed = any(tally.packed_queries is not None for tally in seen.tallies)
        if is_packed and not self.batch.names_documents:
            raise Uncountable("its attention keeps to documents whose bounds are no argument of it")


def spread(batch: Batch, recorder: Recorder) -> Batch:
    """With the sizes of the job's axes, as far as they are known by now."""
    if (layout := recorder.facts.current.layout) is None:
        return batch
    return batch._replace(tp=layout.tp.size, cp=layout.cp.size, ep=layout.ep.size)


def inferred_precision(call: Call, ownership: Ownership) -> Precision | None:
    if (module := call.hooked.module()) is None:
        return None
    cast = precision.cast_by_fsdp(ownership.surroundings())
    return precision.with_narrow_layers(
        module, precision.infer(module, _autocast(call, module), cast)
    )


def _autocast(call: Call, module: nn.Module) -> Any:
    return call.autocast_inside or precision.autocast_around(module) or call.autocast
