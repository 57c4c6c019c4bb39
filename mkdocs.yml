site_name: attn_vlad
use_directory_urls: false # So that the built pages also open from a folder.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, attn_vlad]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # Read the source, and import nothing.
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# With --strict, each of these warnings is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guides: [pooling.md, classifier.md, search.md, loops.md, hloc.md, extending.md]
  - Layers and models: [method.md, layers.md, pools.md, gpu.md, cpu.md, models.md, custom.md, migrating.md, export.md]
  - Training: [training.md, features.md]
  - Photo search: [commands.md, retrieval.md, updating.md, evaluation.md, photos.md]
  - Reference: [api.md, formats.md, benchmarks.md, contributing.md, changelog.md]
