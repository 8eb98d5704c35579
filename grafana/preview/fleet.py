"""Feeds a Prometheus with made-up runs, for drawing the boards. It prints the URL and goes on.

Run `python -m grafana.preview.fleet`. The largest run has a loss spike after four minutes, and one
of its ranks turns slow after ten. After three minutes, the run `bad-batch` crashes, `dead-node`
loses a host, and a link of `lossy-link` starts to lose packets. After twelve, `moe-ablation` hangs.
Each rank records the incidents that a real one would.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict

from benchmarks import hosts
from deploy.generator import rules
from otel_train.core.budget import WAIT_AXES
from tests.support import fleet
from tests.support.processes import Prometheus, fresh_node
from tests.support.promtool import page_of

_WAIT = "train.py:train_step"


def stage(ranks: list[fleet.Rank], minutes: float) -> None:
    saving = 6 < minutes % 9 < 7
    for rank in ranks:
        if rank.run_id == "llama-8b-pretrain":
            slow = minutes > 10
            rank.held_in = "checkpoint" if saving else None
            rank.saved_at = time.time() if saving else rank.saved_at
            rank.step_seconds = 2.4 if slow else 2.0
            rank.busy_share = (0.9 if rank.rank == 43 else 0.68) if slow else 0.8
            rank.starved_share = 0.2 if slow and rank.rank == 43 else 0.03
            rank.cpu_wait_share = 0.25 if slow and rank.rank == 43 else 0.002
            rank.recomputed_share = 0.16 / rank.step_seconds
            rank.wait_weights = {"dp": 5 if slow else 2, "tp": 2, "pp": 4 - rank.rank // 16 / 2}
            spike(rank, minutes)
            rank.peak_gib = 66 + rank.rank % 7 * 0.4 + min(minutes, 8) / 4
            rank.memory_seconds_left = 9000 + 60 * rank.rank if rank.rank % 7 == 6 else None
            rank.layers_step, rank.checksum = 400 + 30 * int(minutes), int(rank.rank == 43 and slow)
            rank.grad_squares = {f"layers.{n}": 0.001 * (1 + n) for n in range(8)}
            rank.retries = int(minutes // 12) * (rank.rank == 6)
            if rank.rank % hosts.RANKS_PER_HOST == 0:
                fill_host(rank, minutes)
        elif rank.run_id == "moe-ablation" and minutes <= 12:
            rank.step_seconds, rank.recomputed_share, rank.starved_share = 4.0, 0.08, 0.07
            rank.busy_share, rank.data_share, rank.other_share = 0.62, 0.05, 0.04
            rank.wait_weights = dict.fromkeys(WAIT_AXES, 1)
        elif rank.run_id == "moe-ablation":
            stuck = rank.rank == 5
            rank.held_in, rank.busy_share = ("forward", 1) if stuck else ("backward", 0)
            rank.collectives_behind = stuck
            stall(rank, "moe.py:route" if stuck else None)
        elif rank.run_id == "sft-support" and minutes > 8:
            rank.state = "finished"
        elif rank.run_id == "bad-batch" and minutes > 3 and rank.state == "running":
            fail(rank, "data.py:collate" if rank.rank == 11 else None)
        elif rank.run_id == "dead-node" and minutes > 3 and rank.state == "running":
            rank.held_in, rank.busy_share = "backward", 0
            stall(rank, None)
            if minutes > 9:
                fail(rank, None)
        elif rank.run_id == "lossy-link" and rank.rank % hosts.RANKS_PER_HOST == 0:
            lossy = max(minutes - 3, 0)
            lost = {"tcp_retransmission": (16, 24), "tcp_out_of_order": (8, 16)}
            rank.network_errors = {
                kind: int(20 * minutes + 3000 * lossy * (rank.rank in ends))
                for kind, ends in lost.items()
            }


def spike(rank: fleet.Rank, minutes: float) -> None:
    """One rank of the last stage, which holds the loss, meets some bad batches."""
    if rank.rank == 52 and minutes > 4:
        rank.loss_factor = 2.0 if minutes < 4.5 else 1.0
        rank.incidents = {"loss_spike": 1}


def fill_host(rank: fleet.Rank, minutes: float) -> None:
    """The workers of one rank grow, and every checkpoint is kept."""
    memory = min(0.4 + 0.02 * minutes, 0.95) if rank.rank == 16 else 0.4
    disk = min(0.6 + 0.04 * ((minutes + 2) // 9), 0.95)
    rank.resource_ratios = {"memory": memory, "shared_memory": 0.2, "checkpoint_disk": disk}
    if rank.rank == 16:
        rank.resource_seconds_left = {"memory": 60 * (1 - memory) / 0.02}
        rank.host_memory_growth = {"workers": 1.8e8}
    elif rank.rank == 0:
        rank.resource_seconds_left = {"checkpoint_disk": 540 * (1 - disk) / 0.04}


def stall(rank: fleet.Rank, place: str | None) -> None:
    """With no place of its own, it waits for a peer."""
    role = "cause" if place else "effect"
    rank.incident = {"kind": "stall", "place": place or _WAIT, "role": role}
    rank.incidents = {"stall": 1}


def fail(rank: fleet.Rank, place: str | None) -> None:
    """With no place of its own, it has lost a peer."""
    role = "cause" if place else "effect"
    rank.state, rank.incident = "failed", {"kind": "crash", "place": place or _WAIT, "role": role}


def is_gone(host: str, minutes: float) -> bool:
    """A failed job's pods go a minute after it."""
    return minutes > {"gpu-e-2": 3}.get(host, {"gpu-d": 4, "gpu-e": 10}.get(host[:5], math.inf))


def main() -> None:
    started = time.time()
    runs = {"llama-8b-pretrain": (64, 4, 2), "moe-ablation": (16, 2, 1), "sft-support": (8, 1, 1)}
    runs |= {"bad-batch": (16, 1, 1), "dead-node": (32, 1, 1), "lossy-link": (32, 1, 1)}
    by_host = defaultdict(list)
    for letter, (name, (size, pp, tp)) in zip("abcdef", runs.items(), strict=True):
        fields = {"run_id": name, "pp": pp, "tp": tp, "noise": 1, "first_step": 400}
        for rank in fleet.job(size, started, hosts.RANKS_PER_HOST, f"gpu-{letter}", **fields):
            by_host[rank.host].append(rank)
    with fresh_node() as node:

        def body_of(host: str) -> bytes | None:
            now, ranks = time.time(), by_host[host]
            if is_gone(host, (now - started) / 60):
                return None
            stage(ranks, (now - started) / 60)
            for rank in ranks:
                rank.advance(now)
            # Unlike a Renderer, it keeps the age of a rank that has ended.
            return bytes(page_of(rank.snapshot(now) for rank in ranks), "utf-8")

        job = hosts.serve(by_host, body_of)
        for target in job["static_configs"]:
            host = target["labels"]["instance"]
            team = "research" if host < "gpu-d" else "product"
            target["labels"] |= {"namespace": team, "node": f"node-{host[4:]}"}
        print(Prometheus(node, job, rules.filled(), seconds=15).url, flush=True)
        time.sleep(3 * 3600)


if __name__ == "__main__":
    main()
