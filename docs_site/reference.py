"""The API reference: a page for each name in `__all__`, grouped as in the README's table of families."""

import re
from dataclasses import dataclass
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
FAMILY = re.compile(r"^\| \[([^]]+)\]\((docs/[\w-]+\.md)\) \| (`.*) \|$", re.MULTILINE)
IMPORTS = "Examples assume `import jax, jax.numpy as jnp, jax_ops as jo`."
INTRODUCTION = f"""# API reference

These names are the whole public API. All ops follow the [rules for every op](../docs/ops.md). {IMPORTS}
"""


@dataclass(frozen=True)
class Entry:
    name: str  # within jax_ops, such as `nms` or `extend.build`
    summary: str
    group: str
    guide: str | None  # its family's page
    is_result_class: bool

    @property
    def path(self) -> str:
        """Classes are kept apart, as `View` and `view` are one file on some systems."""
        return f"api/{'types/' if self.group == 'Types' else ''}{self.name}.md"

    def link(self, root: str = "../") -> str:
        return f"[`{self.name}`]({root}{self.path})"


_entries: dict[str, Entry] = {}


def on_config(config: MkDocsConfig) -> None:
    package = griffe.load("jax_ops", search_paths=[ROOT], allow_inspection=False)
    public = {name: package[name] for name in map(str, package.exports) if not package[name].is_module}
    for module in ("extend", "plot"):
        public |= {f"{module}.{name}": package[module][name] for name in map(str, package[module].exports)}
    families = FAMILY.findall((ROOT / "README.md").read_text())
    places = {name: (title, guide) for title, guide, row in families for name in re.findall(r"`([\w.]+)`", row)}
    for name in sorted(public.keys() - places.keys(), key=lambda name: (public[name].is_class, name)):
        places[name] = ("Types" if public[name].is_class else "Other functions", None)

    _entries.clear()
    for name, place in places.items():
        summary = " ".join(public[name].docstring.value.split("\n\n")[0].split())
        decorators = [x.callable_path for x in public[name].decorators]
        _entries[name] = Entry(name, summary, *place, "jax_ops.core.results.result_class" in decorators)
    section = next(item for item in config.nav if isinstance(item, dict) and "API reference" in item)
    section["API reference"] = [{"All names": "api/index.md"}]
    section["API reference"] += [{title: [{x.name: x.path} for x in group]} for title, group in _groups().items()]


def _groups() -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in _entries.values():
        groups.setdefault(entry.group, []).append(entry)
    return groups


def on_files(files: Files, config: MkDocsConfig) -> Files:
    index = [INTRODUCTION]
    for title, group in _groups().items():
        index += [f"\n## {title}\n", *(f"- {entry.link()}: {entry.summary}" for entry in group)]
    files.append(File.generated(config, "api/index.md", content="\n".join(index)))
    for entry in _entries.values():
        text = f"::: jax_ops.{entry.name}\n"
        if entry.is_result_class:
            text += "\nIt is a frozen dataclass and a pytree, with [the methods of a result](../../docs/results.md).\n"
        if entry.guide:
            has_section = re.search(rf"^## {entry.name}$", (ROOT / entry.guide).read_text(), re.MULTILINE)
            text += f"\nMore in [{entry.group}](../{entry.guide}{f'#{entry.name}' if has_section else ''}).\n"
        files.append(File.generated(config, entry.path, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links the README's table, and the top of each family's page, to the reference."""
    if page.file.src_uri == "README.md":
        return FAMILY.sub(lambda row: re.sub(r"`([\w.]+)`", lambda name: _entries[name[1]].link(""), row[0]), markdown)
    if links := [entry.link() for entry in _entries.values() if entry.guide == page.file.src_uri]:
        title, rest = markdown.split("\n", 1)
        return f"{title}\n\nReference: {', '.join(links)}. {IMPORTS * ('>>>' in rest)}\n{rest}"
    return markdown
