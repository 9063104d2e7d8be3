apiVersion: headway.dev/v1alpha1
kind: TrainingRun
metadata:
  name: sums
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: sums.jsonl
  reward:
    functions:
      - python: rewards.py:last_number
  algorithm:
    name: grpo
    groupSize: 8
    promptsPerStep: 8
    learningRate: 3e-5
  sampling:
    maxTokens: 32
  steps: 30
