# A Kubeflow TrainJob cannot add a container port, so the port and the sidecar are its runtime's.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-with-otel-train
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      # All pods are made anew when one fails.
      failurePolicy: {maxRestarts: 3}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 10001
                    seccompProfile: {type: RuntimeDefault}
                  # Lets the sidecar see a kill for memory, and the stack of a rank that holds the GIL.
                  shareProcessNamespace: true
                  # Time for the ranks to end, and for the sidecar to be scraped once more.
                  terminationGracePeriodSeconds: 60
                  volumes:
                    - name: otel-train
                      emptyDir: {medium: Memory, sizeLimit: 16Mi}
                  initContainers:
                    # A sidecar. It outlives the ranks, so Prometheus learns how they ended.
                    - name: otel-train
                      image: otel-train-demo:0.3.0
                      imagePullPolicy: IfNotPresent
                      restartPolicy: Always
                      command: [otel-train, serve]
                      # Its output has each incident, and this file has the verdict for the pod's status.
                      terminationMessagePath: /dev/termination-log
                      ports:
                        - {name: otel-train, containerPort: 9464}
                      env:
                        - {name: OTEL_TRAIN_RUNTIME_DIR, value: /run/otel-train}
                        # With loopback, which `kubectl port-forward` dials. On IPv6, use "::".
                        - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
                      startupProbe:
                        httpGet: {path: /healthz, port: 9464}
                        periodSeconds: 1
                        failureThreshold: 60
                      resources:
                        # Equal, so that a Guaranteed pod stays Guaranteed.
                        requests: &sidecar {cpu: 250m, memory: 128Mi}
                        limits: *sidecar
                      volumeMounts: &mounts
                        - {name: otel-train, mountPath: /run/otel-train}
                      securityContext: &unprivileged
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                  containers:
                    - name: node
                      image: otel-train-demo:0.3.0
                      imagePullPolicy: IfNotPresent
                      env:
                        - {name: OTEL_TRAIN_RUNTIME_DIR, value: /run/otel-train}
                        # The same in every pod, and after every restart.
                        - name: OTEL_TRAIN_RUN_ID
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                        - name: OTEL_TRAIN_RESTARTS
                          valueFrom: {fieldRef: {fieldPath: "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"}}
                        # Ranks exit after five minutes without a step, so that a hung job is restarted.
                        - {name: OTEL_TRAIN_ABORT_AFTER, value: "300"}
                        # Lets the sidecar read a rank's stack with no capability, on nodes such as Ubuntu's.
                        - {name: OTEL_TRAIN_ALLOW_PTRACE, value: "true"}
                      # The pod's status then has the end of a failed launcher's output.
                      terminationMessagePolicy: FallbackToLogsOnError
                      volumeMounts: *mounts
                      securityContext: *unprivileged
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: demo-train
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-with-otel-train}
  trainer:
    numNodes: 2
    numProcPerNode: 2
    command: [torchrun, examples/train_ddp.py]
