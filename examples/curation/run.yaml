# Both pipelines, with no API and no extra package: easy tasks first, and a bonus for short replies.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../../runs/curation
data:
  eval: ../sums/test.jsonl
judges:
  - {name: correct, use: math}
rollout: {group_size: 8, max_new_tokens: 16}
train: {algorithm: grpo, steps: 10, prompts_per_step: 8, learning_rate: 1e-5}
data_processor:
  task_pipeline:
    input_buffers:
      - path: ../sums/train.jsonl
    dj_config_path: tasks.yaml
    priority_weights: {difficulty: -1}
  experience_pipeline:
    dj_config_path: replies.yaml
    reward_shaping:
      - {stats_key: brevity, op_type: ADD, weight: 0.2}
