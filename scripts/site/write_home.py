"""Write the home page, index.qmd: the README, with the commands that get the code."""

import os
import re
from pathlib import Path


def format_code_section(archive: Path) -> str:
    directory = archive.name.removesuffix(".tar.gz")
    text = (
        f"Download [{archive.name}]({archive.as_posix()}), the source of this site, and unpack it."
    )
    commands = f"tar xzf {archive.name} && cd {directory}"
    if url := os.environ.get("REPOSITORY_URL"):
        text = f"Clone [the repository]({url}), or download [{archive.name}]({archive.as_posix()})."
        commands = f"git clone {url} mesa-lit && cd mesa-lit"
    return (
        f"::: {{.callout-tip icon=false}}\n## Get the code\n{text}\n\n```sh\n{commands}\n```\n:::"
    )


def write_home() -> None:
    text = re.sub(r"\A# .*\n+|<!--.*?-->", "", Path("README.md").read_text("utf-8"))
    text = re.sub(r"(\]\(results/[^)#]+)\.md\b", r"\1.ipynb", text)
    text = re.sub(
        r"!\[([^]]*)\]\(([^)]+)\)",
        lambda match: f'![]({match[2]}){{fig-alt="{match[1].replace('"', "&quot;")}"}}',
        text,
    )
    (archive,) = Path("downloads").glob("*.tar.gz")
    introduction, _, rest = text.partition("\n\n")
    blocks = ['---\ntitle: "mesa-lit"\n---', introduction, format_code_section(archive), rest]
    Path("index.qmd").write_text("\n\n".join(blocks), "utf-8")


if __name__ == "__main__":
    write_home()
