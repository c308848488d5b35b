site_name: Quivers
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: mkdocs
  highlightjs: false
markdown_extensions:
  - codehilite:
      noclasses: true
      guess_lang: false
hooks:
  - docs/site_links.py
exclude_docs: site_links.py
nav:
  - Home: README.md
  - Start:
      - tutorial.md
      - coming-from.md
      - editors.md
  - Models:
      - language.md
      - functions.md
      - library.md
      - smooths.md
      - recurrences.md
      - ode.md
      - arrays.md
      - distributions.md
      - own-families.md
      - data.md
      - labels.md
      - formulas.md
      - design-matrices.md
      - files.md
  - Inference:
      - inference.md
      - results.md
      - prediction.md
      - effects.md
      - comparing.md
      - checking.md
      - variational.md
      - pytorch.md
      - calibration.md
      - long-runs.md
      - parallel.md
      - gpu.md
      - sampler.md
  - changepoints.md
  - segment-programs.md
  - gallery/README.md
  - Reference:
      - api.md
      - command-line.md
      - limits.md
      - performance.md
      - testing.md
      - architecture.md
not_in_nav: gallery/*.md
