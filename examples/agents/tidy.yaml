# A shell task with tree search: read an index, then delete the file that it names. No held-out owner is trained on.
# The warm-up imitates a script that calls the tool properly and picks a file at random.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../../runs/tidy
data:
  train: tidy_data/train.jsonl
  eval: tidy_data/test.jsonl
  demonstrations: tidy_data/demonstrations.jsonl
  system_prompt: You work in a shell.
agent:
  tools: [shell]
  setup_key: setup
  max_turns: 3
  search: {branches: 3}
  credit: trace
judges: ["tidy.py:tidied"]
rollout: {group_size: 9, max_new_tokens: 40}
train: {steps: 36, sft_warmup_steps: 12, prompts_per_step: 4, learning_rate: 4e-5, schedule: linear}
eval: {every: 12}
