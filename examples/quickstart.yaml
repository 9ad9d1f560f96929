# Two-digit sums in at most 16 tokens. No held-out pair of numbers is in the training file, in either order.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../runs/quickstart
data:
  train: sums/train.jsonl
  eval: sums/test.jsonl
judges:
  - {name: correct, use: math}
rollout: {group_size: 8, max_new_tokens: 16}
train: {algorithm: grpo, steps: 20, prompts_per_step: 8, learning_rate: 1e-5}
eval: {every: 5}
