"""A real SLURM of one node, whose GPUs are files."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

from tests.support.ports import free_port
from tests.support.processes import ROOT, eventually, program


class Slurm:
    def __init__(self, node, gpus):
        self._node, folder, user = node, node.directory / "slurm", getpass.getuser()
        (folder / "state").mkdir(parents=True)
        key, socket = folder / "munge.key", folder / "munge.socket"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        node.start(program("munged"), "--foreground", "--force", f"--socket={socket}", *files)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmdPort": free_port(),
            "SlurmUser": user,
            "SlurmdUser": user,
            "AuthInfo": f"socket={socket},cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "SlurmdParameters": "config_overrides",
            "MailProg": program("true"),
            "GresTypes": "gpu",
            "NodeName": f"localhost NodeAddr=127.0.0.1 CPUs={4 * gpus} Gres=gpu:{gpus}",
            "PartitionName": "all Nodes=ALL Default=YES",
        }
        self._variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{gpus - 1}]\n")
        for number in range(gpus):
            (folder / f"gpu{number}").symlink_to(os.devnull)
        eventually(socket.exists)
        daemons = [node.start(program(n), "-D", **self._variables) for n in ("slurmctld", "slurmd")]

        def is_ready():
            assert all(daemon.poll() is None for daemon in daemons), [d.err for d in daemons]
            return self("sinfo", "--noheader", "--format=%T", check=False) == "idle"

        eventually(is_ready)

    def __call__(self, name, *arguments, check=True):
        command = [program(name), *map(str, arguments)]
        env = {**os.environ, **self._variables}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def submit(self, *arguments, **variables):
        """Gives the job's id."""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        options = ["--parsable", "--open-mode=append", f"--output={self._node.directory}/%j.out"]
        command = [program("sbatch"), *options, *arguments]
        job = self._node.start(*command, cwd=ROOT, PATH=path, **self._variables, **variables)
        return job.finish().out.strip()

    def output(self, job):
        return (self._node.directory / f"{job}.out").read_text()

    def state(self, job):
        return self("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    def drain(self):
        self("scancel", "--partition=all")
        eventually(lambda: not self("squeue", "--noheader"))
