# Complete in itself: kubectl apply -f manifests/samples/cpu.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: small-sums
data:
  train.jsonl: |
    {"question": "Ada has 14 lamps and buys 5. How many lamps does Ada have now?", "answer": 19}
    {"question": "Ben has 31 rugs and sells 4. How many rugs does Ben have now?", "answer": 27}
    {"question": "Cleo has 22 desks and buys 7. How many desks does Cleo have now?", "answer": 29}
    {"question": "Dev has 18 clocks and sells 9. How many clocks does Dev have now?", "answer": 9}
---
apiVersion: headway.dev/v1alpha1
kind: TrainingRun
metadata:
  name: small-sums
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  files:
    configMaps: [small-sums]
  data:
    train: train.jsonl
  reward:
    functions:
      - name: math
  algorithm:
    promptsPerStep: 4
    learningRate: 3e-5
  sampling:
    maxTokens: 32
  steps: 20
  storage:
    size: 10Gi
  trainer:
    resources:
      requests: {cpu: 2, memory: 6Gi}
  rollout:
    resources:
      requests: {cpu: 2, memory: 3Gi}
