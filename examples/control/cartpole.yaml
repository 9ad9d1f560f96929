# sapwood run examples/control/cartpole.yaml
control:
  env: CartPole-v1
