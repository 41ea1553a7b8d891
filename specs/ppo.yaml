# yaml-language-server: $schema=schema.json
# Source: Schulman et al. 2017, "Proximal Policy Optimization Algorithms", for Atari, with the
# epsilon and clipping of OpenAI Baselines. Call advance(timesteps=...) after each rollout.
name: adam
lr: {schedule: linear, peak: 2.5e-4, steps: 10000000, unit: timesteps}
eps: 1.0e-5
clip_norm: 0.5
