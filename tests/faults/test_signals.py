"""The script gets its signals, and what their handlers raise, as it would without us."""

import ctypes
import functools
import gc
import json
import signal
import sys
import threading
import time

import pytest
import torch

import otel_train
from otel_train.core.faults import Faults
from otel_train.core.weak import WeakIdentityMap
from tests.support.models import Gpt, clean, train

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

RANDOM_MOMENTS = """
    import gc, json, random, signal
    from torch.utils.data import DataLoader
    class Preempted(Exception):
        pass
    KINDS = [KeyboardInterrupt, SystemExit, Preempted, RuntimeError, TimeoutError]
    raised, batches = [], DataLoader(torch.zeros(4, 4, dtype=torch.long), 2)
    def handler(*_):
        raised.append(kind("from the handler"))
        raise raised[-1]
    signal.signal(signal.SIGALRM, handler)
    gc.freeze()
    gc.set_threshold(20)
    def epoch(run):
        for batch in batches:
            (loss := model(batch).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            garbage = [[index] for index in range(300)]
            if run:
                run.log({"loss": loss})
    def arrivals(run):
        global kind
        moments, arrived = random.Random(0), 0
        for trial in range(600):
            kind = KINDS[trial % len(KINDS)]
            raised.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0005, 0.006))
                while not raised:
                    epoch(run)
            except BaseException as error:
                arrived += error is raised[-1]
            torch.set_grad_enabled(True)  # an interrupted optimizer may leave it off
        return arrived
    epoch(None)
    plain = arrivals(None)
    run = otel_train.instrument(model)
    for _ in range(10):
        epoch(run)
    ours = arrivals(run)
    epoch(run)
    before = run.snapshot().steps
    epoch(run)
    print(json.dumps([plain, ours, run.snapshot().steps - before]))
"""


def test_signals_at_random_moments_arrive_as_often_as_without_us(node):
    plain, ours, later_steps = json.loads(node.script(RANDOM_MOMENTS).finish().out)
    # torch and Python lose one now and then by themselves. Swallowing hooks lose one in three.
    assert plain >= 590 and ours >= plain - 3
    assert later_steps == 2


def test_an_interrupt_as_the_background_thread_is_woken_leaves_no_lock_held(node):
    """Python's own Event keeps its lock for good if it is interrupted as it lets go of it."""
    source = """
        import itertools
        from otel_train.probe import recorder
        recorder.LONG_QUEUE = 0  # so that each hook wakes that thread
        def interrupt(frame, event, _):
            callers = [frame]
            while callers[-1].f_back:
                callers.append(callers[-1].f_back)
            is_waking = any(caller.f_code.co_name == "_hurry" for caller in callers)
            if is_waking and event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt
        for moment in range(20):
            with otel_train.instrument(model) as run:
                events = itertools.count()
                sys.setprofile(interrupt)
                try:
                    train(20)
                except KeyboardInterrupt:
                    print("interrupted")
                sys.setprofile(None)
    """
    job = node.script(source, OTEL_METRICS_EXPORTER="none").finish(seconds=120)
    assert job.out.count("interrupted") == 20


def test_no_code_of_ours_runs_as_objects_are_collected_or_freed():
    model, scaler, called = Gpt(), torch.amp.GradScaler("cpu"), []
    run, events = otel_train.instrument(model), WeakIdentityMap()
    train(model, 3)
    events[scaler] = "state"
    gc.collect()
    before = clean(run).gc_seconds
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        del model, scaler
        gc.collect()
    finally:
        sys.setprofile(None)
    files = {code.co_filename for code in called}
    assert not [file for file in files if "otel_train" in file or "_weakrefset" in file]
    assert len(events) == 0 and clean(run).gc_seconds > before


class Preempted(Exception):
    pass


def plain(signum, frame):
    raise Preempted


def without_arguments(signum, frame):
    del signum, frame
    raise TimeoutError("too long")


def only_once(*args):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise RuntimeError("a worker has died")


class Handler:
    def __call__(self, *_, kind=Preempted):
        del _
        raise kind


@pytest.fixture
def handle():
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def interrupted():
    signal.raise_signal(signal.SIGUSR1)


def wrapped_by_a_library():
    try:
        interrupted()
    except Exception as error:
        raise ValueError("the fake run failed") from error


@pytest.mark.parametrize("hook", [interrupted, wrapped_by_a_library])
@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (plain, Preempted),
        (without_arguments, TimeoutError),
        (only_once, RuntimeError),
        (Handler(), Preempted),
        (functools.partial(Handler().__call__, kind=OSError), OSError),
    ],
)
def test_the_guard_passes_on_what_any_kind_of_handler_raises(handle, hook, handler, kind):
    faults = Faults()
    handle(handler)
    with pytest.raises(kind):
        faults.guard("capture", hook)()
    handle(handler)
    with pytest.raises(kind), faults.shield("capture", "a block"):
        hook()
    assert not any(faults.counts.values())


def test_the_guard_passes_on_what_another_thread_has_raised_in_this_one():
    def hook():
        arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Preempted)
        threading.Timer(0, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments).start()
        for _ in range(6000):
            time.sleep(0.01)

    with pytest.raises(Preempted):
        Faults().guard("capture", hook)()


def test_a_hook_that_fails_while_the_script_handles_a_signal_raises_nothing(handle):
    def hook():
        raise NotImplementedError

    faults = Faults()
    handle(plain)
    try:
        interrupted()
    except Preempted:
        faults.guard("capture", hook)()
    assert faults.counts["capture"] == 1


def test_a_signal_that_the_script_has_blocked_reaches_no_thread_of_ours(node):
    source = """
        import signal
        run = otel_train.instrument(model, log_dir=sys.argv[1])
        train(3)
        time.sleep(2)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.5)
        print(signal.sigwait([signal.SIGUSR1]).name)
    """
    assert node.script(source, node.directory, OPENBLAS_NUM_THREADS=1).finish().out == "SIGUSR1\n"


@linux
def test_only_sigterm_and_sigabrt_get_a_handler_and_the_script_gets_no_child(node):
    source = """
        import re
        def mask(name, pid="self"):
            return int(re.search(name + r":\\s*(\\w+)", open(f"/proc/{pid}/status").read())[1], 16)
        def caught():
            return {number for number in range(1, 32) if mask("SigCgt") >> number - 1 & 1}
        before = caught()
        run = otel_train.instrument(model)
        train(3)
        during = caught()
        if not (child := os.fork()):
            time.sleep(0.5)
            os._exit(0)
        print(sorted(during - before), os.wait()[0] == child)
        run.close()
        assert caught() == before
    """
    assert node.script(source).finish().out == "[6, 15] True\n"
    with open(f"/proc/{node.endpoint_pid()}/status") as status:
        assert "SigBlk:\t0000000000000000\n" in status.read()


MARKED = """
import collections, ctypes, os, random, signal, sys, tempfile, time
from otel_train.runtime.sigterm import sigterm_marker

def depth(n):
    return n and depth(n - 1) + 1

def end_of(is_suspended, seconds):
    ready, tell = os.pipe()
    with tempfile.TemporaryFile() as mark:
        if not (pid := os.fork()):
            libc = ctypes.CDLL(None)
            for _ in range(8 if is_suspended else 0):  # native threads, as torch has
                libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.sleep, 60)
            sigterm_marker.add(mark.fileno())
            os.write(tell, b"x")
            for _ in range(10**7):
                sum(map(depth, range(5)))
            os._exit(0)
        os.read(ready, 1), os.close(ready), os.close(tell)
        time.sleep(seconds)
        if is_suspended:
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), os.pread(mark.fileno(), 99, 0)

moments = random.Random(0)
print({end_of(sys.argv[1] == "True", moments.uniform(0, 0.002)) for _ in range(int(sys.argv[2]))})
"""


@linux
@pytest.mark.parametrize(("is_suspended", "times"), [(False, 1000), (True, 100)])
def test_sigterm_always_leaves_its_mark_and_ends_the_process_as_sigterm(node, is_suspended, times):
    job = node.python(node.write(MARKED, prelude=""), is_suspended, times).finish(seconds=300)
    assert job.out == "{(-15, b'SIGTERM')}\n"


@linux
def test_sigterm_to_a_child_that_python_knows_nothing_of_leaves_no_mark(node):
    source = """
        import ctypes
        otel_train.instrument(model)
        if not (child := (libc := ctypes.PyDLL(None)).fork()):
            libc["raise"](15)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        os.kill(os.getpid(), 9)
    """
    assert node.script(source).finish(-signal.SIGKILL).out == "-15\n"
    assert node.scrape().states() == {0: "lost"}


def test_where_no_mark_can_be_had_the_opening_line_says_so(node):
    source = """
        import platform
        platform.machine = lambda: "ppc64le"
        otel_train.instrument(model)
        train(2)
    """
    assert "SIGTERM cannot be told from SIGKILL here" in node.script(source).finish().err
