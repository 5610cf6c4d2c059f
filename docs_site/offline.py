"""Makes search work on a site that is opened from disk. Material's own plugin for that loads a script from the web."""

import json
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority

# A page on disk may neither fetch a file nor start a worker from one. It may start one from a string.
SCRIPT = """if (location.protocol === "file:") {
  const source = URL.createObjectURL(new Blob([%s]));
  window.Worker = class extends Worker { constructor() { super(source); } };
}
"""


@event_priority(-100)  # after the index is written
def on_post_build(config: MkDocsConfig) -> None:
    site = Path(config.site_dir)
    (worker,) = site.glob("assets/javascripts/workers/search.*.min.js")
    (site / "offline.js").write_text(SCRIPT % json.dumps(worker.read_text()))
    (site / "search/search_index.js").write_text(f"var __index = {(site / 'search/search_index.json').read_text()}")
