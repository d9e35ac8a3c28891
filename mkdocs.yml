site_name: volproc
strict: true
use_directory_urls: false  # so that the built site can be opened from the disk
exclude_docs: pictures/make.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - mkdocs-click
  - pymdownx.details
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false}  # vp.preview lists the options that it passes on
            docstring_section_style: list
            heading_level: 3
            members: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Overview: index.md
  - Installing: guides/install.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/cellpose.md
      - guides/segmenting.md
      - guides/objects.md
      - guides/viewing.md
      - guides/plate.md
      - guides/time-lapse.md
      - guides/tiles.md
      - guides/pyramids.md
      - guides/resuming.md
      - guides/cluster.md
      - guides/own-stage.md
      - guides/neurons.md
      - guides/from-cellpose-contrib.md
      - guides/from-daisy.md
      - guides/errors.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/formats.md
      - reference/tables.md
      - reference/runs.md
      - reference/limits.md
      - reference/examples.md
      - accuracy.md
      - benchmarks.md
      - changes.md
  - For developers:
      - developers/architecture.md
      - developers/methods.md
      - developers/extending.md
      - developers/stored-formats.md
      - developers/testing.md
