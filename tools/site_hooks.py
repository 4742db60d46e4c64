"""Shows each tutorial's notebook as a page of the site, with the outputs that it was saved with."""

import base64
from pathlib import Path

import nbformat
from mkdocs.structure.files import File


def on_files(files, config):
    for notebook in [file for file in files if file.src_uri.endswith(".ipynb")]:
        name, parts = Path(notebook.src_uri), []
        for number, cell in enumerate(nbformat.read(notebook.abs_src_path, as_version=4).cells):
            parts.append(cell.source if cell.cell_type == "markdown" else f"```python\n{cell.source}\n```")
            for output in cell.get("outputs", ()):
                if picture := output.get("data", {}).get("image/png"):
                    path = name.with_name(f"{name.stem}-{number}.png")
                    files.append(File.generated(config, path.as_posix(), content=base64.b64decode(picture)))
                    parts.append(f"![{output.data['text/plain']}]({path.name})")
                else:
                    parts.append(f"```{{ .text .no-copy }}\n{output.get('text') or output.data['text/plain']}\n```")
        parts.insert(1, f"[Download this page as a notebook]({name.name}){{ download }}.")
        files.append(File.generated(config, name.with_suffix(".md").as_posix(), content="\n\n".join(parts)))
    return files
