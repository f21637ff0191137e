# Scales the replicas that serve tenants on their queue wait. It needs KEDA and the Prometheus Operator, whose
# Prometheus must select the PodMonitor. Put that Prometheus's address in scaling.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaling.yaml]
patches:  # or each apply would undo the scaling
  - target: {kind: StatefulSet, name: replica}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
