"""Real training, into which a test injects a fault, against the same training without us."""

import contextlib
import functools
import random
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import otel_train
from tests.support.models import Gpt, ids, loss_of

EXIT_SECONDS = 2


class Training:
    """With dropout, shuffling, a scaler, clipping, eval and a checkpoint: most hooks get a turn."""

    def __init__(self, **options):
        torch.manual_seed(0)
        random.seed(0)
        self.model = Gpt(dropout=0.1)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self._scaler = torch.amp.GradScaler("cpu")
        self._loader = DataLoader(ids(16), 2, shuffle=True)
        self.run = otel_train.instrument(self.model, **options) if options else None

    def epoch(self):
        model, optimizer, scaler = self.model, self._optimizer, self._scaler
        for batch in self._loader:
            scaler.scale(loss := loss_of(model(batch))).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if self.run:
                self.run.log({"own": loss})
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            model.eval()(batch)
            torch.save(model.train().state_dict(), Path(folder, "model.pt"))

    def outcome(self):
        weights = [parameter.detach().numpy().tobytes() for parameter in self.model.parameters()]
        return weights, torch.get_rng_state().tolist(), random.getstate()


@functools.cache
def _unobserved():
    training = Training()
    training.epoch()
    training.epoch()
    return training.outcome()


@contextlib.contextmanager
def trial(caplog, said, **options):
    """The block runs between two epochs. Of our warnings, `said` must be in the only one."""
    expected = _unobserved()
    caplog.clear()
    training = Training(**{"peak_flops": 1e12, "run_id": "r", **options})
    training.epoch()
    yield training.run
    training.epoch()
    began = time.monotonic()
    training.run.close()
    assert time.monotonic() - began < EXIT_SECONDS
    assert training.outcome() == expected
    assert not torch.overrides._get_current_function_mode_stack()
    if said is not ...:
        assert [said in message for message in caplog.messages] == [True] * bool(said), caplog.text
