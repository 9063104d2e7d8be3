apiVersion: v2
name: headway
description: The Headway operator, which runs asynchronous RL post-training for language models
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
