"""Starts Python jobs as forks of a server that has imported torch, which saves seconds for each.

The server forks while the interpreter is still starting up. So a forked script is its main
program, with no frame below it, and it ends as any script does, with exit handlers and a status.
"""

import contextlib
import ctypes
import functools
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import garbage

# An optimizer imports Dynamo, which takes as long as torch does.
TORCH = ("torch", "torch._dynamo", "torch.distributed.run")
# Python, the linker and torch read variables with these beginnings as they start.
_READ_AT_START = ("PYTHON", "LD_", "OMP_", "OPENBLAS_", "MKL_", "TORCH_", "TORCHDYNAMO_")
_READ_AT_START += ("TORCHINDUCTOR_", "STANDIN_REDUCTION")
_LONGEST_REQUEST = 2**20


def can_fork(command, env, usual_env):
    """Whether a fork of a server with the `usual_env` would be the same as a fresh start."""
    names = [name for name in env | usual_env if name.startswith(_READ_AT_START)]
    is_usual = all(env.get(name) == usual_env.get(name) for name in names)
    return sys.platform == "linux" and is_usual and _program(command) is not None


def _program(command):
    """`python [-u] (script | -m module) arguments` without its first one or two words."""
    words = command[2:] if command[1:2] == ["-u"] else command[1:]
    is_plain = words and (words[0] == "-m" or not words[0].startswith("-"))
    return words if command[0] == sys.executable and is_plain else None


def start_server(env, modules):
    """Gives the socket of a server, which ends when that is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    path = os.pathsep.join([str(Path(__file__).with_name("fork_server")), env["PYTHONPATH"]])
    with theirs:
        subprocess.Popen(
            [sys.executable, "-m", "the_job", str(theirs.fileno()), *modules],
            env=env | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
    return ours


class Fork:
    """A job that a server has forked, with as much of `Popen` as tests and launchers use."""

    def __init__(
        self, server, args, env, *, cwd=None, stdin=None, stdout=None, stderr=None, **options
    ):
        self.args, self.returncode = list(map(str, args)), None
        request = {"args": self.args, "env": env, "cwd": str(cwd or os.getcwd()), **options}
        # The server answers on this socket, first with the pid and then with the exit status.
        self._answers, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reader, writer = os.pipe() if stdin == subprocess.PIPE else (os.dup(0), None)
        self.stdin = writer and io.FileIO(writer, "w")
        streams = [reader, stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
        with theirs, io.FileIO(reader):
            socket.send_fds(server, [json.dumps(request).encode()], [theirs.fileno(), *streams])
        self.pid = int(self._answers.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            self._answers.settimeout(timeout)
            try:
                # Only peeked at, since a signal's handler may raise before it is stored.
                self.returncode = int(self._answers.recv(32, socket.MSG_PEEK))
            except (BlockingIOError, TimeoutError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._answers.close()
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def import_and_serve(requests, modules):
    with garbage.lasting_imports():
        for module in modules:
            importlib.import_module(module)
    _serve(requests)


def _serve(requests):
    """Returns only in a fork, which is then ready to run its job."""
    answers = {}  # each running job's pid and socket, by a descriptor that tells of its end
    while True:
        for ready in select.select([requests, *answers], [], [])[0]:
            if ready is not requests:
                pid, answer = answers.pop(ready)
                _tell(answer, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                _close(ready, answer)
                continue
            request, descriptors, _, _ = socket.recv_fds(requests, _LONGEST_REQUEST, 4)
            if not request:
                os._exit(0)
            answer, *streams = descriptors
            if pid := os.fork():
                answers[os.pidfd_open(pid)] = pid, answer
                _tell(answer, pid)
                _close(*streams)
                continue
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            _close(requests.detach(), *descriptors, *answers, *(a for _, a in answers.values()))
            return _become(**json.loads(request))


def _tell(answer, number):
    with contextlib.suppress(BrokenPipeError):
        os.write(answer, str(number).encode())


def _close(*descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def _become(args, env, cwd, start_new_session=False, rank_imports=None):
    if start_new_session:
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if rank_imports is not None and _split_off_server(rank_imports):
        return
    sys.modules["torch"].default_generator.seed()
    if args[1] == "-u":
        raw = io.FileIO(1, "w", closefd=False)
        sys.stdout = sys.__stdout__ = io.TextIOWrapper(raw, write_through=True)
    sys.orig_argv, words = args, _program(args)
    # Python's next act is to call this function of runpy's, with two arguments that we ignore.
    runpy._run_module_as_main = _module(*words[1:]) if words[0] == "-m" else _script(*words)


def _module(name, *arguments, run=runpy._run_module_as_main):
    sys.argv[:] = ["-m", *arguments]
    sys.path.insert(0, os.getcwd())
    sys.modules.pop(name, None)
    return lambda *_: run(name)


def _script(name, *arguments):
    path, names = Path(name).absolute(), vars(sys.modules["__main__"])
    sys.argv[:] = [name, *arguments]
    sys.path.insert(0, str(path.parent))
    names |= {"__file__": str(path), "__cached__": None}
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    # A C function adds no frame, and takes no notice of arguments beyond its own.
    evaluate = ctypes.PyDLL(None).PyEval_EvalCode
    evaluate.restype = ctypes.py_object
    return functools.partial(evaluate, *map(ctypes.py_object, (code, names, names)))


def _split_off_server(modules):
    """Gives this launcher a server of its own, so that its ranks share a parent with no others.

    That server imports the modules once for all of them. It returns True in each of those ranks.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        import_and_serve(theirs, modules)
        return True
    theirs.close()

    class Popen(subprocess.Popen):
        def __new__(cls, args, **options):
            is_rank = options.get("start_new_session") and _program(list(args))
            return Fork(ours, args, **options) if is_rank else super().__new__(cls)

    def run(args, *, run=subprocess.run, **options):
        if options != {"capture_output": True, "text": True} or not _program(list(args)):
            return run(args, **options)
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            code = Fork(ours, args, dict(os.environ), stdout=out, stderr=err).wait()
            out.seek(0), err.seek(0)
            return subprocess.CompletedProcess(args, code, out.read(), err.read())

    subprocess.run = run  # for the demo's measurement of the peak
    handler = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
    subprocess.Popen = sys.modules[handler].Popen = Popen
    return False
