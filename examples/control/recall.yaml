# Your own environment. It needs memory: with control.policy=mlp the return stays near 0.
output: ../../runs/recall
control:
  env: recall.py:Recall
  env_args: {length: 7}
  policy: lstm
  total_steps: 40000
