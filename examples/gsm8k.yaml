# Grade-school maths. For a folder with train.jsonl and test.jsonl, add: data.train=/FOLDER data.eval=/FOLDER
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../runs/gsm8k
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
judges:
  - {name: correct, use: math}
rollout: {group_size: 8, max_new_tokens: 256}
train: {algorithm: grpo, steps: 200, prompts_per_step: 8, learning_rate: 3e-6}
eval: {every: 25, rows: 256}
