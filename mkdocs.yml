# This builds the manual in docs/ as a site. Run `mkdocs serve` to read it, or `mkdocs build` to write it to site/.
site_name: defrag
site_description: Pack language-model training data into chunks that are related, whole and full.
strict: true

# The site loads nothing from other hosts. So web fonts are off, and there is no repo_url, for which
# the theme would ask GitHub for the repository's statistics.
theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

plugins:
  - search

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences  # renders the title="..." of a fenced block
  - toc:
      permalink: true
      toc_depth: 3
      # This gives each heading the anchor that GitHub gives it, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify
        kwds:
          case: lower

# With `strict`, each of these warnings fails the build.
validation:
  nav:
    omitted_files: warn
    not_found: warn
    absolute_links: warn
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

# A page without a label here is listed under its own title.
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Guides:
      - guides/pretraining.md
      - guides/retrievers.md
      - guides/defragment.md
      - guides/stage.md
      - guides/fine-tuning.md
      - guides/trainers.md
      - guides/cluster.md
      - guides/takedowns.md
  - Reference:
      - reference/command-line.md
      - reference/python.md
      - reference/packing.md
      - reference/inputs.md
      - reference/selection.md
      - reference/structure.md
      - reference/code.md
      - reference/repacking.md
      - reference/retrievers.md
      - reference/comparing.md
      - reference/training.md
      - reference/fine-tuning.md
      - reference/exporting.md
      - reference/scale.md
      - reference/clusters.md
      - reference/format.md
  - Evidence and design:
      - benchmarks.md
      - trial.md
      - design.md
