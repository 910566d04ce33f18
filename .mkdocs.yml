site_name: optsolve
site_description: Root finding, least squares, minimisation and linear solves in JAX
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Getting started: index.md
  - Choosing a solver: solvers.md
  - Fitting a population: fitting.md
  - Intervals and likelihoods: inference.md
  - Mixed effects: mixed.md
  - ODEs: odes.md
  - Solvers inside models: models.md
  - Linear solves: linear.md
  - Constraints: constraints.md
  - Derivatives: derivatives.md
  - When a solve fails: failures.md
  - What JAX cannot trace: tracing.md
  - Large and distributed problems: scale.md
  - Coming from other libraries: migration.md
  - Examples: examples.md
  - Benchmarks: benchmarks.md
  - API: api.md
  - Architecture: architecture.md
  - Changelog: changelog.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
