apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fraudstream
resources: [workers.yaml, scaling.yaml, home.yaml, network.yaml]
labels:
  - pairs: {app.kubernetes.io/name: fraudstream}
    includeSelectors: true
# Build the Dockerfile, push the image, and name it here.
images:
  - {name: fraudstream, newName: registry.example.com/fraudstream, newTag: 0.1.0}
# A change to the settings renames the ConfigMap, which restarts the pods.
configMapGenerator:
  - {name: fraudstream-settings, files: [fraudstream.toml]}
patches:
  - {path: pods.yaml, target: {kind: Deployment}}
