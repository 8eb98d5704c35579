"""OTLP receivers on loopback, built on the official protobuf definitions."""

import contextlib
import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as messages
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as service


@contextlib.contextmanager
def http_collector(keys=None, status=200):
    """Gives its URL, and a list of each push's headers and request. `keys` turns TLS on."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            if self.path == "/v1/metrics":
                request = messages.ExportMetricsServiceRequest.FromString(body)
                received.append((self.headers, request))
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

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
def grpc_collector(keys=None):
    received = []

    class Receiver(service.MetricsServiceServicer):
        def Export(self, request, context):
            received.append((dict(context.invocation_metadata()), request))
            return messages.ExportMetricsServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_MetricsServiceServicer_to_server(Receiver(), server)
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
