# Two pods of two ranks each, as an Indexed Job. It needs Kubernetes 1.29 for the sidecar.
apiVersion: v1
kind: Service
metadata:
  name: demo
spec:
  # Gives the first pod the DNS name at which the ranks meet, and `why` one name for all pods.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: demo}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: demo
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A hang fails both pods, so this allows three restarts. torchrun exits with 1 whatever its ranks'
  # status was, so a podFailurePolicy cannot tell a hang from a crash.
  backoffLimit: 6
  # A new pod would otherwise join ranks that are still on their way out.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: demo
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
        - name: train
          image: otel-train-demo:0.3.0
          imagePullPolicy: IfNotPresent
          command: [torchrun, examples/train_ddp.py]
          env:
            - {name: OTEL_TRAIN_RUNTIME_DIR, value: /run/otel-train}
            # The same in every pod, and after every restart.
            - name: OTEL_TRAIN_RUN_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            # Ranks exit after five minutes without a step, so that a hung job is restarted.
            - {name: OTEL_TRAIN_ABORT_AFTER, value: "300"}
            # Lets the sidecar read a rank's stack with no capability, on nodes such as Ubuntu's.
            - {name: OTEL_TRAIN_ALLOW_PTRACE, value: "true"}
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: "2"}
            - {name: PET_MASTER_ADDR, value: demo-0.demo}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          # The pod's status then has the end of a failed launcher's output.
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: *mounts
          securityContext: *unprivileged
