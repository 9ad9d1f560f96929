# The quickstart on a Ray cluster that is already running. Only the last section is new.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../runs/cluster
data:
  train: sums/train.jsonl
  eval: sums/test.jsonl
judges:
  - {name: correct, use: math}
rollout: {group_size: 8, max_new_tokens: 16}
train: {algorithm: grpo, steps: 20, prompts_per_step: 8, learning_rate: 1e-5}
eval: {every: 5}
cluster: {address: auto, samplers: 2, trainers: 2}
