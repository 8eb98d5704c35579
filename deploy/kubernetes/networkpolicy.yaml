# Optional. The endpoint has no authentication: this keeps it to Prometheus and the job's own pods.
# A pod that a policy selects refuses all other traffic, so the job's pods must admit each other.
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
      ports:
        - {protocol: TCP, port: 9464}
