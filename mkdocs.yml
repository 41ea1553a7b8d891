# Zensical builds the site from this file. `make docs` first runs docs/assemble.py.
site_name: optiframe
site_description: Write an optimizer once, and get the same numbers on torch, Keras and optax.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # So that links work in a site that is opened from the disk.
extra_css: [style.css]

theme:
  font: false  # The site loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            allow_inspection: false  # The source is only read, so no framework is needed.
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            line_length: 88
            members: false
            merge_init_into_class: true
            group_by_category: false
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - guide-porting.md
      - guide-rl.md
      - guide-fine-tuning.md
  - Train:
      - frameworks.md
      - hosts.md
      - other-hosts.md
      - models.md
      - mixed-precision.md
      - compiling.md
      - watching.md
      - settings.md
      - schedulers.md
      - solvers.md
  - Save and resume:
      - resuming.md
      - checkpoints.md
  - Port:
      - porting.md
      - configs.md
      - addons.md
      - comparing.md
      - parity.md
      - differences.md
  - Scale up:
      - memory.md
      - gpu.md
      - distributed.md
      - hogwild.md
  - Training loops:
      - approximators.md
      - decision-transformer.md
  - Extend:
      - rules.md
      - architecture.md
  - Reference:
      - spec.md
      - groups.md
      - schedules.md
      - api/equations.md
      - api/commands.md
      - performance.md
      - changelog.md
  - API:
      - api.md
      - api/specs.md
      - api/torch.md
      - api/keras.md
      - api/optax.md
      - api/optimizer.md
      - api/hosts.md
      - api/checkpoints.md
      - api/porting.md
      - api/extending.md
      - api/approximators.md
      - api/transformer.md
      - api/schedulers.md
