# yaml-language-server: $schema=schema.json
# Source: the defaults of RAdam (Liu et al. 2020) inside Lookahead (Zhang et al. 2019), with the
# period of Wright's Ranger (2019). This is the same optimizer as {name: ranger}.
name: ranger
lr: 1.0e-3
lookahead: {period: 6, step_size: 0.5}
