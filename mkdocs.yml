site_name: untilt
site_description: Find where a model carries a bias, remove it with a small edit, and prove it on held-out data.
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - Recipes and commands: recipes.md
  - Data: data.md
  - Kinds of bias: biases.md
  - Locating a bias: locate.md
  - Choosing a method: choosing.md
  - Methods: methods.md
  - Edits and export: edits.md
  - Models: models.md
  - Results: results.md
  - Architecture: architecture.md
  - Python API: api.md
markdown_extensions:
  - pymdownx.superfences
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
            heading_level: 3
            members_order: source
            docstring_options: {warnings: false}
