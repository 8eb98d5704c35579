"""OTLP receivers on loopback, built on the official protobuf definitions."""

import contextlib
import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

REQUESTS = {
    "/v1/metrics": metrics_service_pb2.ExportMetricsServiceRequest,
    "/v1/traces": trace_service_pb2.ExportTraceServiceRequest,
    "/v1/logs": logs_service_pb2.ExportLogsServiceRequest,
}


class Reply(NamedTuple):
    """`status` is a number for HTTP, and a code's name for gRPC. `body` may be a message."""

    status: int | str = 200
    body: object = b""
    headers: tuple = ()
    retry_after: float | None = None


@contextlib.contextmanager
def http_collector(keys=None, answer=lambda request: Reply()):
    """Gives its URL, and a list of each push's headers and request. `keys` turns TLS on."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            received.append((self.headers, request := REQUESTS[self.path].FromString(body)))
            status, body, headers, retry_after = answer(request)
            body = body if isinstance(body, bytes) else body.SerializeToString()
            self.send_response_only(status)
            for header in (*headers, ("Content-Length", len(body))):
                self.send_header(*header)
            if retry_after is not None:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        if keys:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(keys / "cert.pem", keys / "key.pem")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http{'s' * bool(keys)}://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


@contextlib.contextmanager
def grpc_collector(keys=None, answer=lambda request: Reply()):
    received = []

    class Receiver:
        def __init__(self, response):
            self.response = response

        def Export(self, request, context):
            received.append((dict(context.invocation_metadata()), request))
            status, body, _, retry_after = answer(request)
            if status == 200:
                return body or self.response()
            if retry_after is not None:
                info, details = error_details_pb2.RetryInfo(), status_pb2.Status()
                info.retry_delay.FromSeconds(retry_after)
                details.details.add().Pack(info)
                context.set_trailing_metadata(
                    [("grpc-status-details-bin", details.SerializeToString())]
                )
            context.abort(grpc.StatusCode[status], body.decode())

    server = grpc.server(ThreadPoolExecutor(1))
    for name, messages, service in (
        ("Metrics", metrics_service_pb2, metrics_service_pb2_grpc),
        ("Trace", trace_service_pb2, trace_service_pb2_grpc),
        ("Logs", logs_service_pb2, logs_service_pb2_grpc),
    ):
        receiver = Receiver(getattr(messages, f"Export{name}ServiceResponse"))
        getattr(service, f"add_{name}ServiceServicer_to_server")(receiver, server)
    if keys:
        pair = (keys / "key.pem").read_bytes(), (keys / "cert.pem").read_bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http{'s' * bool(keys)}://127.0.0.1:{port}", received
    finally:
        server.stop(None).wait()


COLLECTORS = {"http/protobuf": http_collector, "grpc": grpc_collector}


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def spans_in(received):
    resources = [r for _, request in received for r in getattr(request, "resource_spans", ())]
    return [span for r in resources for scope in r.scope_spans for span in scope.spans]


def logs_in(received):
    resources = [r for _, request in received for r in getattr(request, "resource_logs", ())]
    return [log for r in resources for scope in r.scope_logs for log in scope.log_records]
