"""Lays the site out as the repository is, and makes a page of each notebook and source that the manual links to."""

import base64
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
LANGUAGES = {".py": "python", ".cc": "cpp", ".cu": "cuda", ".h": "cpp", ".toml": "toml", ".txt": "cmake"}


class Rendered(File):
    """A page made from something that is not Markdown, under that thing's own path."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(kind: type[File], path: Path, content: str | bytes, **options: InclusionLevel) -> None:
        files.append(kind.generated(config, path.relative_to(ROOT).as_posix(), content=content, **options))

    paths = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        paths.append(Path(config.docs_dir, file.src_uri))
    for path in paths:
        add(File, path, path.read_bytes())

    notebooks = sorted(ROOT.glob("notebooks/*.ipynb"))
    for path in notebooks:
        pictures: dict[str, bytes] = {}
        add(Rendered, path, "\n\n".join(_cells(path, pictures)))
        for name, picture in pictures.items():
            add(File, path.with_name(name), picture)

    linked = {target for path in paths if path.suffix == ".md" for target in _targets(path)}
    for path in sorted(linked - {*paths, *notebooks}):
        if path.exists():  # MkDocs reports the others
            add(Rendered, path, "\n\n".join(_listing(path)), inclusion=InclusionLevel.NOT_IN_NAV)
    return files


def _targets(page: Path) -> list[Path]:
    links = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    return [Path(os.path.normpath(page.parent / link)) for link in links]


def _fenced(text: str, language: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def _cells(path: Path, pictures: dict[str, bytes]) -> Iterator[str]:
    """The notebook as it is stored; nothing is run. Its pictures go into `pictures`, by file name."""
    for cell in json.loads(path.read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            yield source
            continue
        yield _fenced(source, "cpp" if source.startswith("%%writefile") else "python")
        for output in cell["outputs"]:
            data = output.get("data", {"text/plain": output.get("text")})
            if "image/png" in data:
                name = f"{path.stem}-{len(pictures) + 1}.png"
                pictures[name] = base64.b64decode(data["image/png"])
                yield f"![What the cell above draws]({name})"
            else:
                yield _fenced("".join(data["text/plain"]), "{ .text .output }")
    yield f"To run this, open `{path.relative_to(ROOT)}` in a clone."


def _listing(path: Path) -> Iterator[str]:
    yield "---\nsearch: {exclude: true}\n---"
    yield f"# `{path.relative_to(ROOT)}`"
    if path.is_file():
        yield _fenced(path.read_text(), LANGUAGES.get(path.suffix, "text"))
    for file in sorted(path.rglob("*")):
        if file.suffix in LANGUAGES and "build" not in file.relative_to(path).parts:
            yield f"## `{file.relative_to(path)}`"
            yield _fenced(file.read_text(), LANGUAGES[file.suffix])
