# The manual as a site. Paths are those of the repository, so that a link works in both: see docs_site/pages.py.
site_name: jax_ops
site_dir: out/site
use_directory_urls: false
hooks: [docs_site/pages.py, docs_site/reference.py, docs_site/offline.py]
watch: [README.md, CHANGELOG.md, docs_site, examples, jax_ops, notebooks]

nav:
  - Start:
      - Overview: README.md
      - docs/install.md
      - docs/tour.md
      - docs/results.md
  - Guides:
      - R-CNN: docs/training.md
      - YOLO: docs/yolo.md
      - DETR: docs/detr.md
      - Instance masks: docs/masks.md
      - Rotated boxes: docs/rotated.md
      - docs/low-precision.md
      - docs/signals.md
      - Your own op: docs/tutorial.md
      - Coming from another library: docs/migrating.md
  - Notebooks:
      - Detection: notebooks/detection.ipynb
      - Post-processing: notebooks/post_processing.ipynb
      - Straightening text: notebooks/perspective.ipynb
      - Registering photographs: notebooks/registration.ipynb
      - Training in bfloat16: notebooks/stochastic_rounding.ipynb
      - Float8 and float4: notebooks/quantization.ipynb
      - A learned Fourier filter: notebooks/fourier_filter.ipynb
      - notebooks/own_op.ipynb
  - docs/faq.md
  - Reference:
      - Rules and limits: docs/ops.md
      - Platforms and export: docs/platforms.md
      - Boxes: docs/detection.md
      - Post-processing: docs/heads.md
      - Regions: docs/regions.md
      - Points: docs/sampling.md
      - docs/layers.md
      - docs/elementwise.md
      - docs/strided.md
      - docs/programs.md
      - Between devices: docs/devices.md
      - The kit: docs/extend.md
  - API reference: []  # filled by docs_site/reference.py
  - Speed:
      - docs/speed.md
      - GPU: docs/speed/gpu.md
      - CPU: docs/speed/cpu.md
  - Changelog: CHANGELOG.md
  - Working on jax_ops:
      - docs/contributing.md
      - docs/building.md
      - docs/architecture.md
      - docs/adding-an-op.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  custom_dir: docs_site/theme
  font: false
  features: [toc.integrate, navigation.footer, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [manual.css]
extra:
  polyfills: [offline.js]  # written by docs_site/offline.py

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false }
            filters: ["!^_", "^__getitem__$"]
            heading_level: 1
            members_order: source
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false
