model:
output: /frozen/control
seed: 0
mode: both
device: cpu
precision: auto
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
judges: []
rollout:
  group_size: 8
  max_new_tokens: 512
  temperature: 1.0
  top_p: 1.0
  top_k:
  stop: []
  memory_gb:
  partial: 0
  timeout:
  retries: 2
  on_failure: drop_rollout
train:
  algorithm: grpo
  steps:
  epochs: 1
  max_steps:
  prompts_per_step: 4
  passes: 1
  learning_rate: 1e-06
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
  lora_rank:
  lora_alpha:
  tokens_per_pass:
  save_every:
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
data_processor:
control:
  policy: gru
  hidden_sizes:
  - 2
  memory_size: 2
  share_network: false
  normalize_observations: true
  normalize_values: true
  env: Pendulum-v1
  env_args: {}
  total_steps: 32
  envs: 2
  workers: 0
  timeout: 600.0
  steps_per_env: 8
  fragment_length: 8
  context_length:
  batch_size: 8
  epochs: 10
  learning_rate: 0.001
  anneal: true
  discount: 0.99
  gae_lambda: 0.95
  clip: 0.2
  value_clip:
  value_coef: 0.5
  value_warmup_steps: 0
  entropy_coef: 0.0
  max_grad_norm: 5.0
  start_from:
  kl_coef: 0.1
  kl_decay: 0.9995
  buffer_gb: 1.0
  eval_episodes: 20
  eval_max_steps: 10000
cluster:
sampler:
