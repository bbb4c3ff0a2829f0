"""After Quarto has rendered: copy each notebook into the site, and link to it from its page."""

import html
import os
import shutil
from pathlib import Path

SITE = Path("_site")


def add_download(notebook: Path) -> None:
    page = SITE / notebook.with_suffix(".html")
    links = [f'<a href="{notebook.name}" download>Download this notebook</a>']
    if url := os.environ.get("REPOSITORY_URL"):
        links.append(f'<a href="{html.escape(url)}/blob/HEAD/{notebook.as_posix()}">Repository</a>')
    start, marker, rest = page.read_text("utf-8").partition('<header id="title-block-header"')
    rest = rest.replace(
        "</header>", f'<p class="notebook-links">{" · ".join(links)}</p></header>', 1
    )
    page.write_text(start + marker + rest, "utf-8")
    shutil.copy(notebook, SITE / notebook)


if __name__ == "__main__":
    for notebook in [*Path("nbs").rglob("*.ipynb"), *Path("results").rglob("*.ipynb")]:
        if (SITE / notebook.with_suffix(".html")).exists():
            add_download(notebook)
