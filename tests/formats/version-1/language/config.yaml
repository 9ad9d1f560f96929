model: /frozen/base
output: /frozen/language
seed: 0
mode: both
device: cpu
precision: fp32
trust_remote_code: false
data:
  prompt_key:
  response_key:
  messages_key:
  chosen_key:
  rejected_key:
  answer_key:
  system_prompt:
  train:
  eval:
  demonstrations:
  shuffle: true
  chat_template: true
  template_arguments: {}
  reply_prefix: ''
  max_prompt_tokens:
judges:
- name: brevity
  use: /frozen/freeze.py:brevity
  url:
  token_env:
  weight: 1.0
  args: {}
  data_source: []
  whole_group:
  timeout:
  retries:
  concurrency: 64
  isolate: true
rollout:
  group_size: 2
  max_new_tokens: 32
  temperature: 1.0
  top_p: 1.0
  top_k:
  stop:
  - a
  - b
  - c
  - d
  - e
  - f
  - g
  - h
  - i
  - j
  - k
  - l
  - m
  - n
  - o
  - p
  - q
  - r
  - s
  - t
  - u
  - v
  - w
  - x
  - y
  - z
  - A
  - B
  - C
  - D
  - E
  - F
  - G
  - H
  - I
  - J
  - K
  - L
  - M
  - N
  - O
  - P
  - Q
  - R
  - S
  - T
  - U
  - V
  - W
  - X
  - Y
  - Z
  memory_gb:
  partial: 0
  timeout:
  retries: 2
  on_failure: drop_rollout
train:
  algorithm: ppo
  steps: 4
  epochs: 1
  max_steps:
  prompts_per_step: 1
  passes: 1
  learning_rate: 0.001
  schedule: constant
  schedule_steps:
  min_learning_rate_ratio: 0.0
  warmup_steps: 0
  weight_decay: 0.0
  adam_betas:
  - 0.9
  - 0.999
  max_grad_norm: 1.0
  advantage:
  loss:
  advantage_epsilon: 0.0001
  average:
  clip_low: 0.2
  clip_high:
  kl_coef: 0.0
  kl_estimator: k3
  entropy_coef: 0.0
  discount: 1.0
  gae_lambda: 0.95
  value_coef: 0.1
  value_learning_rate: 0.001
  dpo_beta: 0.1
  opmd_tau: 1.0
  sft_warmup_steps: 0
  demonstrations_per_step:
  mix_weight: 0.1
  max_sequence_tokens:
  lora_rank: 1
  lora_alpha:
  tokens_per_pass:
  save_every: 2
  keep_checkpoints: 1
eval:
  every:
  at_start: true
  rows:
  samples: 1
  temperature:
  judge:
  keep_best: false
  patience:
  base_url:
  api_key_env:
buffer:
  order: oldest
  capacity: 10000
  max_reuse: 1
  max_staleness:
  filter:
  max_refills: 8
  keep_steps:
synchronizer:
  sync_interval: 1
  sync_offset: 0
monitor:
  loggers: []
  project:
  name:
  samples: 16
  samples_every: 10
agent:
  tools: []
  environment: /frozen/freeze.py:Echo
  sandbox:
  setup_key:
  max_turns: 30
  max_output_chars: 8000
  timeout: 60.0
  concurrency: 32
  search:
  credit: outcome
  step_penalty: 0.01
data_processor:
control:
cluster:
sampler:
