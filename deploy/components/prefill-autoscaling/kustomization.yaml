# Scales the prefill replicas on their own queue wait. It needs the components roles and autoscaling.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scaling.yaml]
patches:  # or each apply would undo the scaling
  - target: {kind: StatefulSet, name: prefill}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
