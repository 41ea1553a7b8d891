# yaml-language-server: $schema=schema.json
# Source: Haarnoja et al. 2018, "Soft Actor-Critic: Off-Policy Maximum Entropy Deep Reinforcement
# Learning with a Stochastic Actor".
name: adam
lr: 3.0e-4
