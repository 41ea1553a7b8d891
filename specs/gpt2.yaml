# yaml-language-server: $schema=schema.json
# Source: Karpathy's nanoGPT recipe for GPT-2 (124M), with minGPT's exclusions from weight decay.
name: adamw
lr: {schedule: cosine, peak: 6.0e-4, warmup_steps: 2000, steps: 600000, end: 6.0e-5}
betas: [0.9, 0.95]
clip_norm: 1.0
weight_decay: {value: 0.1, exclude: [bias, norm, embedding]}
