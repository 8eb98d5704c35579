"""The kinds of a host's network errors."""

from __future__ import annotations

RETRANSMISSION = "tcp_retransmission"
PORT_ERROR = "infiniband_error"
LINK_DROP = "infiniband_link_drop"
