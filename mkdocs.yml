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
  - Worked analyses:
      - how-to/multilevel.md
      - how-to/logistic.md
      - how-to/meta-analysis.md
      - how-to/survival.md
      - how-to/missing-data.md
      - how-to/smooth.md
      - how-to/model-choice.md
      - gallery/README.md
  - Bring data:
      - data.md
      - files.md
      - labels.md
  - Write a model:
      - formulas.md
      - language.md
      - distributions.md
      - design-matrices.md
      - smooths.md
      - library.md
      - recurrences.md
      - ode.md
      - arrays.md
      - functions.md
      - own-families.md
      - pytorch.md
      - editors.md
  - Fit it:
      - inference.md
      - variational.md
      - long-runs.md
      - parallel.md
      - gpu.md
  - Report and check:
      - results.md
      - effects.md
      - prediction.md
      - checking.md
      - comparing.md
      - calibration.md
  - Find changes:
      - changepoints.md
      - monitoring.md
      - segment-programs.md
  - Look up:
      - api.md
      - command-line.md
      - limits.md
      - performance.md
  - Develop Quivers:
      - architecture.md
      - inside-fit.md
      - sampler.md
      - testing.md
not_in_nav: gallery/*.md
