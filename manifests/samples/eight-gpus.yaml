# One GPU of 80 GB trains and seven generate. It needs a claim `models` that many nodes can mount, and two Secrets:
#   kubectl create secret generic hub --from-literal=HF_TOKEN=...
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... \
#     --from-literal=AWS_REGION=...
apiVersion: headway.dev/v1alpha1
kind: TrainingRun
metadata:
  name: gsm8k-eight-gpus
spec:
  image: registry.example.com/headway:0.1.0-cuda
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
  modelCache:
    claimName: models
  data:
    train: https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/train.jsonl
  reward:
    replicas: 2
    functions:
      - name: math
  algorithm:
    promptsPerStep: 128
  sampling:
    maxTokens: 1024
  steps: 500
  storage:
    url: s3://my-bucket/runs/gsm8k-eight-gpus
  deadlineSeconds: 172800
  trainer:
    resources:
      requests: {cpu: 8, memory: 64Gi}
      limits: {nvidia.com/gpu: 1}
    podTemplate:
      spec:
        tolerations: &gpus
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: main
            envFrom:
              - secretRef: {name: hub}
              - secretRef: {name: s3}
  rollout:
    replicas: 7
    resources:
      requests: {cpu: 4, memory: 24Gi}
      limits: {nvidia.com/gpu: 1}
    podTemplate:
      spec:
        tolerations: *gpus
        containers:
          - name: main
            envFrom:
              - secretRef: {name: hub}
