# It needs a Secret named octavo, with the database, the store and a first token. See docs/server.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, workers.yaml]
images:
  - name: octavo
    newName: octavo  # where you pushed the images
patches:
  - path: pod.yaml
    target: {kind: Deployment}
