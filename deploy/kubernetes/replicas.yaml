# A StatefulSet, so that each replica keeps its volume of weights and compiled kernels.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: replica}
spec:
  serviceName: replicas
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector: {matchLabels: {app: replica}}
  template:
    metadata: {labels: {app: replica}}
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
        # User 1000 must be able to write it. Many shared volumes ignore fsGroup, and then the start fails and says so.
        - {name: files, persistentVolumeClaim: {claimName: files}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}  # for NCCL, if a replica has several GPUs
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
---
# HAProxy sends tenants to every address of this name.
apiVersion: v1
kind: Service
metadata: {name: replicas}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # HAProxy asks /ready itself
  selector: {app: replica}
  ports: [{name: http, port: 8000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 50Gi}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: replica}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: replica}}}
