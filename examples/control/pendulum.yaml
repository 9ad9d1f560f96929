# Continuous actions, with an evaluation every 20 steps.
output: ../../runs/pendulum
control:
  env: Pendulum-v1
eval:
  every: 20
