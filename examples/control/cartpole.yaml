# sapwood run examples/control/cartpole.yaml
output: ../../runs/cartpole
control:
  env: CartPole-v1
