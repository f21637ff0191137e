# As kubernetes/replicas.yaml, but for its role and its label, which keeps it out of HAProxy's list.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: prefill}
spec:
  serviceName: prefill
  replicas: 1
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector: {matchLabels: {app: prefill}}
  template:
    metadata: {labels: {app: prefill}}
    spec:
      terminationGracePeriodSeconds: 85
      enableServiceLinks: false  # the Service named fairlane would set FAIRLANE_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: fairlane
          image: fairlane
          args: [serve, --redis-url, "redis://redis:6379", --files-dir, /files, --shutdown-delay, "3", --shutdown-timeout, "60"]
          envFrom: [{secretRef: {name: fairlane}}]
          env:
            - {name: FAIRLANE_DEVICE, value: cuda}  # to use CPUs, make it cpu and drop the limit below
            - {name: FAIRLANE_ROLE, value: prefill}
            - {name: FAIRLANE_PEER_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: FAIRLANE_PEER_PORT, value: "8100"}
            - {name: FAIRLANE_REMOTE_PREFILL_TOKENS, value: "512"}
            # With no CPU limit, the default would be a thread for each of the node's cores.
            - {name: FAIRLANE_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
          ports: [{name: http, containerPort: 8000}]
          resources: {requests: {cpu: "4", memory: 8Gi}, limits: {nvidia.com/gpu: "1"}}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts:
            - {name: files, mountPath: /files}
            - {name: cache, mountPath: /home/fairlane/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: files, persistentVolumeClaim: {claimName: files}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}  # for NCCL, if a replica has several GPUs
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: prefill}
spec: {clusterIP: None, selector: {app: prefill}}
---
# NIXL listens on a free port and asks for no credential, so only replicas may reach any port but the API's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: peers}
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [replica, prefill]}]}
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [replica, prefill]}]}}]
    - ports: [{port: 8000}]
