"""A thread's wait for a core, and a cgroup's quota."""

import os
import subprocess
import sys
import threading
import time

import pytest

from otel_train.core import cpu
from otel_train.core.faults import Faults
from otel_train.core.records import Facts, Placement
from otel_train.sources.cpu import CpuWait

# The formats are those of the kernel's sched-bwc and cgroup-v2 documents.
V1 = {
    "cpu/pod/cpu.cfs_quota_us": "250000\n",
    "cpu/pod/cpu.cfs_period_us": "100000\n",
    "cpu/pod/cpu.stat": "nr_periods 90\nnr_throttled 40\nthrottled_time 3000000000\n",
    "cpu/pod/job/cpu.cfs_quota_us": "-1\n",
    "cpu/pod/job/cpu.cfs_period_us": "100000\n",
}
V2 = {
    "pod/cpu.max": "800000 100000\n",
    "pod/job/cpu.max": "250000 100000\n",
    "pod/job/cpu.stat": "usage_usec 1\nnr_periods 90\nnr_throttled 30\nthrottled_usec 9000000\n",
}
IN_CONTAINER = {name.removeprefix("pod/job/"): V2[name] for name in V2 if "job" in name}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("4:memory:/other\n1:cpu,cpuacct:/pod/job\n0::/\n", V1, (2.5, 3)),
        ("0::/pod/job\n", V2, (2.5, 3)),
        ("0::/pod/job\n", IN_CONTAINER, (2.5, 3)),
        ("0::/pod/job\n", {"pod/job/cpu.max": "max 100000\n"}, None),
        ("0::/\n", {}, None),
    ],
)
def test_the_tightest_quota_and_its_throttling(tmp_path, membership, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quota = cpu.tightest_quota(membership, tmp_path)
    assert (quota and (quota.cores, quota.throttled_seconds())) == expected


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel counts none")
def test_a_thread_that_never_sleeps_either_runs_or_waits_for_a_core():
    source, own, cores = CpuWait(Faults()), threading.get_native_id(), os.sched_getaffinity(0)
    facts = Facts(Placement("host"), "Model", "2", training_thread_id=own)
    spin = "import time; print(flush=True); end = time.time() + 60\nwhile time.time() < end: pass"
    os.sched_setaffinity(0, [min(cores)])
    try:
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as rival:
            rival.stdout.readline()
            source.poll(facts)
            began_at, ran = time.monotonic(), time.thread_time()
            while time.monotonic() < began_at + 1:
                pass
            off_core = time.monotonic() - began_at - (time.thread_time() - ran)
            source.poll(facts)
            rival.kill()
    finally:
        os.sched_setaffinity(0, cores)
    assert 0.2 < source.values()["cpu_wait_seconds"] < off_core + 0.1
