site_name: untilt
site_description: Find where a model carries a bias, remove it with a small edit, and prove it on held-out data.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/screening.md
      - tutorials/judge.md
      - tutorials/heads.md
      - tutorials/shortcut.md
      - tutorials/fact.md
      - tutorials/own-method.md
  - Manual:
      - recipes.md
      - verdict.md
      - data.md
      - biases.md
      - locate.md
      - choosing.md
      - methods.md
      - edits.md
      - serving.md
      - models.md
  - Reference:
      - reference/recipe.md
      - reference/commands.md
      - api.md
  - About:
      - results.md
      - architecture.md
extra_css: [style.css]
hooks: [tools/site_hooks.py]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            docstring_options: {warnings: false}
