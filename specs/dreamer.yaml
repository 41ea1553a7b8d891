# yaml-language-server: $schema=schema.json
# Source: Hafner et al. 2025, "Mastering diverse control tasks through world models" (DreamerV3),
# with the defaults of the authors' code. Each tensor's gradient is clipped as a whole, and the
# first update has a rate of 0.
name: laprop
lr: {schedule: constant, peak: 4.0e-5, warmup_steps: 1000}
betas: [0.9, 0.999]
eps: 1.0e-20
adaptive_clip: {value: 0.3, eps: 1.0e-3, per_tensor: true}
