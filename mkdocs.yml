site_name: captum-faithful
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "!^(attribute_future|get_name|multiplies_by_inputs)$"]
            inherited_members: true
            merge_init_into_class: true
            preload_modules: [captum_common]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Tutorial: [index.md]
  - How to:
      - own-model.md
      - any-model.md
      - tables-and-text.md
      - inspection.md
      - evaluation.md
      - troubleshooting.md
  - Methods: [mhe.md, coiba.md, baselines.md, metrics.md]
  - Evidence: [figures.md, claims.md]
  - Reference: [captum.md, command-line.md, datasets.md, file-formats.md]
  - API: [api/mhe.md, api/coiba.md, api/metrics.md, api/faithful.md]
  - Contributing: [architecture.md]
