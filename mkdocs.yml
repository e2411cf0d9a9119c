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
  - index.md
  - concepts.md
  - Explain a prediction: [choosing.md, any-model.md, tables-and-text.md, captum.md, command-line.md]
  - Find what a model relies on: [inspection.md]
  - Compare methods:
      [evaluation.md, research.md, metrics.md, datasets.md, funnybirds.md, claims.md]
  - Methods: [mhe.md, coiba.md, baselines.md]
  - troubleshooting.md
  - API reference: [api/mhe.md, api/coiba.md, api/metrics.md, api/faithful.md]
  - Contributing: [architecture.md, benchmarks.md]
