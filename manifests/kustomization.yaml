# Name the image that you built below, then: kubectl apply --server-side --kustomize manifests
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, crd.yaml, operator.yaml]
images:
  - name: headway
    newName: registry.example.com/headway
    newTag: 0.1.0
# Runs that name no image get the operator's.
replacements:
  - source: {kind: Deployment, name: headway-operator, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: headway-operator}
        fieldPaths: [spec.template.spec.containers.0.args.0]
        options: {delimiter: "=", index: 1}
