# Optional. The endpoint has no authentication: this keeps it to Prometheus, the on-call and the job.
# A pod that a policy selects refuses all other traffic, so the job's pods must admit each other.
# `kubectl port-forward` and `kubectl exec` are not subject to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: demo
spec:
  podSelector: &job
    matchLabels: {batch.kubernetes.io/job-name: demo}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
        # A pod of this namespace from which `otel-train why` or `top` is run.
        - podSelector:
            matchLabels: {otel-train/on-call: "true"}
      ports:
        - {protocol: TCP, port: 9464}
