# Continuous actions, with an evaluation every 20 steps.
control:
  env: Pendulum-v1
eval:
  every: 20
