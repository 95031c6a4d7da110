site_name: pymc_moments
theme:
  name: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
nav:
  - index.md
  - tutorial.md
  - choosing-a-method.md
  - Posteriors:
      - simulators.md
      - abc.md
      - population.md
      - synthetic-likelihood.md
      - emulation.md
      - costly-simulators.md
  - Statistics and checks:
      - summaries.md
      - choosing-statistics.md
      - checking.md
  - Point estimates:
      - estimation.md
      - simulated-moments.md
  - Generation:
      - learned-moments.md
      - textures.md
  - Moving here:
      - migrating.md
      - from-statsmodels.md
  - Reference:
      - mathematics.md
      - api.md
      - benchmarks.md
      - contributing.md
