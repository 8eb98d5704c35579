"""The training job behind `otel-train demo`."""
