# Kubernetes gives a GPU to one container, so the trainer has it and two replicas generate on CPUs. That suits small
# models. With a time-sliced GPU or two MIG slices, give `rollout` the trainer's limit and one replica.
apiVersion: headway.dev/v1alpha1
kind: TrainingRun
metadata:
  name: gsm8k-one-gpu
spec:
  image: registry.example.com/headway:0.1.0-cuda
  model:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
  data:
    train: https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/train.jsonl
  reward:
    functions:
      - name: math
  sampling:
    maxTokens: 256
  steps: 200
  storage:
    size: 30Gi
  trainer:
    resources:
      requests: {cpu: 2, memory: 16Gi}
      limits: {nvidia.com/gpu: 1}
    podTemplate:
      spec:
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  rollout:
    replicas: 2
    resources:
      requests: {cpu: 8, memory: 8Gi}
