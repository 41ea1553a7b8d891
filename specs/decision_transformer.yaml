# yaml-language-server: $schema=schema.json
# Source: Chen et al. 2021, "Decision Transformer: Reinforcement Learning via Sequence Modeling",
# as in the authors' code for the Gym tasks.
name: adamw
lr: {schedule: constant, peak: 1.0e-4, warmup_steps: 10000, offset: 1}
clip_norm: 0.25
weight_decay: 1.0e-4
