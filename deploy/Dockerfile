# From the repository's root: docker build -f deploy/Dockerfile -t otel-train-demo:0.3.0 .
FROM python:3.12-slim

# torch's default build brings several GB of CUDA, which the demo does not use. To leave it out,
# pass the index of PyTorch's CPU wheels with --build-arg PIP_EXTRA_INDEX_URL=...
ARG PIP_EXTRA_INDEX_URL
RUN pip install --no-cache-dir torch==2.13.0 numpy

WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY otel_train otel_train
COPY deploy deploy
COPY grafana grafana
COPY examples examples
RUN pip install --no-cache-dir '.[otlp]' && useradd --uid 10001 --create-home train

USER 10001
# Loopback cannot be reached from outside a container. Publish the port with care.
ENV OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0
EXPOSE 9464
CMD ["otel-train", "demo", "--steps", "20000"]
