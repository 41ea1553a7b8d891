# yaml-language-server: $schema=schema.json
# Source: Karpathy's nanoGPT recipe for GPT-2 (124M), with two differences. Embeddings are spared
# from decay, as in minGPT. Update n of the warm-up, from 0, has n/2000 of the peak, where nanoGPT
# has (n + 1)/2001; for that, extend this with lr: {warmup_steps: 2001, steps: 600001, offset: 1}.
name: adamw
lr: {schedule: cosine, peak: 6.0e-4, warmup_steps: 2000, steps: 600000, end: 6.0e-5}
betas: [0.9, 0.95]
clip_norm: 1.0
weight_decay: {value: 0.1, exclude: [bias, norm, embedding]}
