"""What launchers and schedulers say about this process: its rank, its job and its run id."""

from __future__ import annotations

import hashlib
import ipaddress
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from otel_train.core import torchrun
from otel_train.core.config import is_volatile
from otel_train.core.records import Placement
from otel_train.core.settings import label_text

# Rank, world size and local rank, most trusted first: torchrun started by srun inherits the
# one SLURM_PROCID of its node. SLURM_STEP_NUM_TASKS is set by srun alone, whereas SLURM_NTASKS
# also reaches a lone process in a batch script.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
# The workers of multiprocessing.Pool, concurrent.futures and joblib's loky run these.
_POOL_MODULE = re.compile(r"\.(pool|futures\.process|process_executor)$")
_IMPORTED_BY = os.getpid()
# The scheduler's count of restarts, for one that sets no variable of its own.
RESTARTS = "OTEL_TRAIN_RESTARTS"


def _count(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isascii() and text.isdigit() else None


def placement(distributed: tuple[int, int] | None = None, *, training: bool = False) -> Placement:
    """This process's place, given torch.distributed's rank and world size if it has them.

    A process that may yet join a group has no rank. One that is `training` outside any group
    and under no launcher is a job of its own.
    """
    rank, world_size, local_rank = _launcher_ranks()
    if distributed is not None:
        if (rank, world_size) != distributed:
            local_rank = _count("LOCAL_RANK")
        rank, world_size = distributed
    elif rank is None and (training or not _may_join_a_group()):
        rank, world_size = 0, 1
    if world_size == 1 and local_rank is None:
        local_rank = 0
    return Placement(label_text(socket.gethostname()), rank, local_rank, world_size, _restarts())


def _restarts() -> int | None:
    """The same on all nodes, or else None."""
    if nodes_count_restarts_apart():
        return None
    counts = (_count("TORCHELASTIC_RESTART_COUNT"), _scheduler_restarts())
    known = [count for count in counts if count is not None]
    return sum(known) if known or scheduler_job() else None


def _scheduler_restarts() -> int | None:
    given = _count(RESTARTS)
    return _count("SLURM_RESTART_COUNT") if given is None else given


def nodes_count_restarts_apart() -> bool:
    """An agent counts only its own workers' failures, and one on a new node starts from 0."""
    return torchrun.may_restart() and _count("LOCAL_WORLD_SIZE") != _count("WORLD_SIZE")


def attempt_mark() -> str:
    """The same in all ranks. It changes with each restart that the launch lets all of them see."""
    # The agents settle the world size and the port together. Left to themselves, they may keep
    # the port over a restart.
    settled = map(_count, ("WORLD_SIZE", "MASTER_PORT")) if torchrun.is_agents_worker() else ()
    return repr([_scheduler_restarts(), *settled])


def _launcher_ranks() -> tuple[int | None, int | None, int | None]:
    # Spawned workers inherit their parent's variables, which then describe the node or the pod.
    # Only a LOCAL_RANK shows that someone set them for this very process.
    if multiprocessing.parent_process() is not None and _count("LOCAL_RANK") is None:
        return None, None, None
    for names in _RANK_VARIABLES:
        rank, world_size, local_rank = map(_count, names)
        if rank is None or world_size is None or rank >= world_size:
            continue
        if names[0] == "RANK" and local_rank is None and "PET_NPROC_PER_NODE" in os.environ:
            return None, None, None  # Kubeflow's RANK counts pods
        if names[1] == "SLURM_NTASKS" and rank == 0 and _is_batch_script():
            continue
        return rank, world_size, local_rank
    return None, None, None


def _is_batch_script() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ and "SLURM_STEP_ID" not in os.environ


def _may_join_a_group() -> bool:
    hints = ("MASTER_ADDR", "LOCAL_RANK", "WORLD_SIZE", "PET_NNODES")
    return multiprocessing.parent_process() is not None or any(n in os.environ for n in hints)


def scheduler_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID") or None


def is_on_one_node(world_size: int | None) -> bool:
    """False unless the launcher shows it."""
    local_sizes = map(_count, ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"))
    if world_size is not None and world_size in local_sizes:
        return True
    return _count("SLURM_JOB_NUM_NODES") == 1 or _launch().startswith("process ")


def in_kubernetes() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def default_run_id(argv: Sequence[str] | None = None, trial: str | None = None) -> str:
    """The script's name and a hash that all ranks, and all restarts of the job, arrive at.

    `trial` sets a worker that trains by itself apart from the launch's other workers.
    """
    name, *arguments = _command(argv)
    words = [_launch(), *arguments, *filter(None, [trial])]
    if ray_run := _ray_train_run(name):
        name, *words = ray_run  # each of Ray's workers has arguments of its own
    return f"{label_text(name) if name and name[0] != '-' else 'python'}-{_digest(words)[:8]}"


def command_digest(*more: str) -> str:
    """The same in every rank, launch and resume of one experiment, as far as its command shows."""
    words = _command(None)
    if ray_run := _ray_train_run(words[0]):
        words = list(ray_run)
    return _digest([*words, os.environ.get("SLURM_ARRAY_TASK_ID", ""), *more])[:16]


def _command(argv: Sequence[str] | None) -> list[str]:
    """The script's name, and the arguments that all its ranks and resumes share."""
    script, *arguments = (sys.argv if argv is None else argv) or [""]
    path = Path(script)
    name = path.parent.name if path.stem == "__main__" else path.stem
    return [name, *_stable_arguments(arguments)]


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(words).encode("utf-8", "backslashreplace")).hexdigest()


def _ray_train_run(script: str) -> tuple[str, str] | None:
    """The name and the folder by which Ray Train itself knows a run when it resumes it."""
    if script != "default_worker":
        return None
    try:
        context = sys.modules["ray.train"].get_context()
        return context.get_experiment_name(), context.get_storage().experiment_fs_path
    except (KeyError, AttributeError, RuntimeError):  # a worker of Ray's, but not of Ray Train's
        return None


def default_run_id_by_size() -> Callable[[int | None], str]:
    """The default run id as a function of the world size, which is None until it is known.

    A worker may join a process group after `instrument`. Only then is it clear whether it is a
    rank of its parent's job or a trial of its own.
    """
    as_rank = default_run_id()
    trial = _trial()
    as_trial = as_rank if trial is None else default_run_id(trial=trial)
    expected = as_rank if _worker_module() == "torch.multiprocessing.spawn" else as_trial
    return lambda size: expected if size is None else as_trial if size == 1 else as_rank


def _worker_module() -> str:
    """The module of the function that multiprocessing runs in this process."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return str(getattr(target, "__module__", ""))


def is_worker() -> bool:
    """Whether the script has started this process, perhaps as one trial of several."""
    return _trial() is not None


def _trial() -> str | None:
    """What tells this worker from its siblings, or None in a process that is no worker."""
    has_parent = multiprocessing.parent_process() is not None
    is_bare_fork = not has_parent and os.getpid() != _IMPORTED_BY
    # A pool deals its tasks out by chance, so no worker of a restarted job goes on from this one.
    if is_bare_fork or _POOL_MODULE.search(_worker_module()):
        return _process(os.getpid())
    if not has_parent or _launcher_ranks()[0] is not None:
        return None
    # Which child of which task it is, since a restart of the job starts them in the same order.
    birth_order = getattr(multiprocessing.current_process(), "_identity", os.getpid())
    return f"worker {birth_order} of {[_count(names[0]) for names in _RANK_VARIABLES]}"


def _stable_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, less those that differ between ranks or after a resume."""
    value_follows = False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        is_option = argument.startswith("-")
        if (is_option or equals) and is_volatile(name):
            value_follows = not equals
            continue
        if not value_follows or is_option:
            yield argument
        value_follows = False


def _launch() -> str:
    if job := scheduler_job():
        return f"slurm {job}"
    if (elastic := os.environ.get("TORCHELASTIC_RUN_ID", "none")) not in ("none", ""):
        return f"torchrun {elastic}"
    if (rendezvous := _lasting_rendezvous()) and _names_one_machine(rendezvous[0]):
        return f"rendezvous {rendezvous} {_namespace()}"
    master = os.environ.get("MASTER_ADDR") or os.environ.get("PET_MASTER_ADDR")
    if master and not is_loopback(master):
        return f"master {master}"
    # mpirun's ranks on other nodes have another parent, but share the job's namespace.
    for name in ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"):
        if namespace := os.environ.get(name):
            return f"mpi {namespace}"
    return _process(_launcher_pid())


def _lasting_rendezvous() -> tuple[str, int] | None:
    """Where rank 0 may move to another node, and MASTER_ADDR with it, this stays."""
    return torchrun.rendezvous() if torchrun.may_restart() or in_kubernetes() else None


def _names_one_machine(host: str) -> bool:
    return not is_loopback(host) and host not in ("0.0.0.0", "::")


def _namespace() -> str:
    """A Service's short name means another Service in each namespace of Kubernetes."""
    try:
        text = Path("/etc/resolv.conf").read_text(errors="replace") if in_kubernetes() else ""
    except OSError:
        return ""
    found = re.search(r"(?m)^search\s+(\S+\.svc\.\S+)", text)
    return found[1] if found else ""


def may_split_run_id() -> bool:
    """Whether this node calls the rendezvous by a name that the job's other nodes cannot use."""
    rendezvous = _lasting_rendezvous()
    if rendezvous is None or _names_one_machine(rendezvous[0]):
        return False
    return (_count("GROUP_WORLD_SIZE") or 1) > 1 and _launch().startswith(("master ", "process "))


def _process(pid: int) -> str:
    return f"process {socket.gethostname()} {pid} {_start_time(pid)}"


def _launcher_pid() -> int:
    if (parent := multiprocessing.parent_process()) is not None and parent.pid is not None:
        return parent.pid
    # Lightning's first rank starts the others, and gives them a LOCAL_RANK but no RANK.
    if "RANK" not in os.environ and "NODE_RANK" in os.environ and _count("LOCAL_RANK") == 0:
        return os.getpid()
    launched = "LOCAL_RANK" in os.environ or (_launcher_ranks()[1] or 1) > 1
    return os.getppid() if launched else os.getpid()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().partition(".")[0] == "localhost"


def _start_time(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[19]
    except (OSError, IndexError):
        pass
    try:  # macOS has no /proc
        command = ["ps", "-o", "lstart=", "-p", str(pid)]
        return subprocess.run(command, capture_output=True, text=True, timeout=2).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
