"""The host's network counters, read from files in the kernel's own forms."""

import os
import subprocess

import pytest

import otel_train
from otel_train.core.faults import Faults
from otel_train.core.records import Facts, Placement
from otel_train.sources import network
from tests.support.models import Gpt, train
from tests.support.processes import eventually

FIRST = Facts(Placement("h", rank=8, local_rank=0), "M", "2")
SNMP = """\
Icmp: InMsgs InErrors
Icmp: 7 0
Tcp: RtoAlgorithm MaxConn InSegs OutSegs RetransSegs InErrs
Tcp: 1 -1 12065708 12115541 {} 3
Udp: InDatagrams NoPorts
Udp: 5 0
"""
NETSTAT = """\
TcpExt: TCPRcvCoalesce TCPOFOQueue TCPOFODrop
TcpExt: 1043750 {} 0
MPTcpExt: OFOQueue
MPTcpExt: 0
"""


class Kernel:
    def __init__(self, folder):
        self.net, self.adapters = folder, folder / "infiniband"

    def tcp(self, retransmitted, out_of_order):
        (self.net / "snmp").write_text(SNMP.format(retransmitted))
        (self.net / "netstat").write_text(NETSTAT.format(out_of_order))

    def port(self, adapter, **counts):
        folder = self.adapters / adapter / "ports" / "1" / "counters"
        folder.mkdir(parents=True, exist_ok=True)
        for name, count in counts.items():
            (folder / name).write_text(f"{count}\n")
        return folder


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    kernel = Kernel(tmp_path)
    monkeypatch.setattr(network, "NET", kernel.net)
    monkeypatch.setattr(network, "ADAPTERS", kernel.adapters)
    monkeypatch.setattr(network, "PORT_SECONDS", 0.0)
    return kernel


def polled(source, facts=FIRST):
    source.poll(facts)
    return source.values()["network_errors"]


def comes_to(source, **counts):
    eventually(lambda: polled(source) == counts)


def test_tcp_is_counted_from_the_start_of_the_run(kernel):
    kernel.tcp(900, 40)
    source = network.NetworkErrors(Faults())
    assert polled(source) == {"tcp_retransmission": 0, "tcp_out_of_order": 0}
    kernel.tcp(925, 43)
    assert polled(source) == {"tcp_retransmission": 25, "tcp_out_of_order": 3}


def test_ports_are_counted_from_the_start_of_the_run_and_across_a_reset(kernel):
    kernel.port("mlx5_0", link_downed=3, symbol_error=500, port_rcv_errors=7)
    kernel.port("mlx5_1", link_downed=0, port_rcv_remote_physical_errors=0, port_xmit_wait=0)
    source = network.NetworkErrors(Faults())
    comes_to(source, infiniband_error=0, infiniband_link_drop=0)
    kernel.port("mlx5_0", symbol_error=540, port_rcv_errors=9)
    kernel.port("mlx5_1", link_downed=1, port_rcv_remote_physical_errors=80, port_xmit_wait=999)
    comes_to(source, infiniband_error=42, infiniband_link_drop=1)
    kernel.port("mlx5_0", link_downed=0, symbol_error=5, port_rcv_errors=0)
    comes_to(source, infiniband_error=47, infiniband_link_drop=1)


def test_a_counter_that_cannot_be_read_is_absent_and_the_rest_go_on(kernel):
    (kernel.port("hfi1_0", symbol_error="N/A (no PMA)", link_downed=2) / "port_rcv_errors").mkdir()
    comes_to(network.NetworkErrors(Faults()), infiniband_link_drop=0)


def test_an_adapter_that_never_answers_holds_nothing_up_and_is_withdrawn(kernel, monkeypatch):
    counter = kernel.port("mlx5_0", link_downed=0) / "link_downed"
    source = network.NetworkErrors(Faults())
    comes_to(source, infiniband_link_drop=0)
    os.mkfifo(pipe := counter.with_name("pipe"))
    writer = os.open(pipe, os.O_RDWR)  # a read waits for as long as this is open
    try:
        pipe.replace(counter)
        monkeypatch.setattr(network, "STALE_SECONDS", 0.2)
        comes_to(source)
    finally:
        counter.unlink()
        os.close(writer)


@pytest.mark.parametrize(
    ("rank", "local_rank", "counts"),
    [(8, 0, True), (9, 1, False), (0, None, True), (3, None, False), (None, None, False)],
)
def test_only_the_nodes_first_rank_counts(kernel, rank, local_rank, counts):
    kernel.tcp(0, 0)
    facts = Facts(Placement("h", rank, local_rank), "M", "2")
    assert bool(polled(network.NetworkErrors(Faults()), facts)) == counts


def test_the_endpoint_shows_no_more_retransmissions_than_nstat_saw_during_the_run(node):
    def nstat():
        shown = subprocess.check_output(["nstat", "-asz", "TcpRetransSegs"], text=True)
        return int(shown.split()[-2])

    before, model = nstat(), Gpt()
    with otel_train.instrument(model):
        train(model, 2)
        scrape = node.scrape_when(lambda scrape: "tcp_retransmission" in scrape.text)
    count = scrape.value("train_host_network_errors_total", kind="tcp_retransmission")
    assert 0 <= count <= nstat() - before
