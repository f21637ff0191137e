# Push the image, name it below, and then:
#   kubectl create namespace fairlane
#   kubectl -n fairlane create secret generic fairlane --from-literal=FAIRLANE_ADMIN_KEY=... --from-literal=FAIRLANE_METRICS_KEY=...
#   kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fairlane
resources: [kubernetes/replicas.yaml, kubernetes/redis.yaml, kubernetes/haproxy.yaml]
images:
  - {name: fairlane, newName: fairlane, newTag: 0.1.0}
configMapGenerator:
  - {name: haproxy, files: [haproxy.cfg]}
