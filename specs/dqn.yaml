# yaml-language-server: $schema=schema.json
# Source: Mnih et al. 2015, "Human-level control through deep reinforcement learning".
# The paper's RMSProp is centered, with its 0.01 inside the root.
name: rmsprop
lr: 2.5e-4
alpha: 0.95
eps: 0.01
eps_mode: inside
centered: true
