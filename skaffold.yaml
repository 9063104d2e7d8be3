# skaffold dev --default-repo REGISTRY     builds the CPU image and installs the chart, again after each edit
# skaffold run --default-repo REGISTRY --profile cuda
apiVersion: skaffold/v4beta13
kind: Config
metadata:
  name: headway
build:
  artifacts:
    - image: headway
      docker:
        buildArgs:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
deploy:
  helm:
    releases:
      - name: headway
        chartPath: charts/headway
        namespace: headway
        createNamespace: true
        wait: true
        setValueTemplates:
          image.repository: "{{.IMAGE_REPO_headway}}"
          image.tag: "{{.IMAGE_TAG_headway}}@{{.IMAGE_DIGEST_headway}}"
profiles:
  - name: cuda
    patches:
      - op: remove
        path: /build/artifacts/0/docker/buildArgs/TORCH_INDEX
