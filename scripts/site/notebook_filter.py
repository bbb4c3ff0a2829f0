"""Quarto's notebook filter. It runs no cell.

A chapter keeps its code without nbdev's directives, and each exported name gets an anchor for the
reference. A result note loses its code, and its outputs become Markdown, so that a computed heading
is in the table of contents.
"""

import json
import re
import sys

QUARTO_DIRECTIVES = ("#| fig-alt", "#| fig-cap", "#| echo", "#| code-fold")


def make_cell(source: str, cell_type: str = "markdown") -> dict:
    return {"cell_type": cell_type, "metadata": {}, "source": source.splitlines(keepends=True)}


def convert_title_cell(source: str) -> list[dict]:
    "The first heading is the title, and a quotation under it is the subtitle."
    heading = re.match(r"# (.+)\n*(?:> (.+))?", source)
    if not heading:
        return [make_cell(source)]
    fields = {"title": heading[1], "subtitle": heading[2]}
    lines = [
        f"{key}: {json.dumps(text, ensure_ascii=False)}" for key, text in fields.items() if text
    ]
    front_matter = make_cell("\n".join(["---", *lines, "---"]), "raw")
    return [front_matter, make_cell(source[heading.end() :].lstrip())]


def convert_note_output(output: dict) -> dict:
    if name := output.get("metadata", {}).get("figure"):
        alt_text = output["metadata"].get("alt", name).replace("\\", "").replace('"', "&quot;")
        return make_cell(f'![](figures/{name}.png){{fig-alt="{" ".join(alt_text.split())}"}}')
    return make_cell("".join(output.get("data", {}).get("text/markdown", "")))


def convert_chapter_cell(cell: dict) -> list[dict]:
    source = "".join(cell["source"])
    directives = re.match(r"(#\|.*(\n|\Z))*", source)[0].splitlines()
    code = "\n".join(source.splitlines()[len(directives) :]).strip("\n")
    if not code or "#| hide" in directives:
        return []
    for output in cell["outputs"]:
        if html := output.get("data", {}).get("text/html"):  # or Quarto fetches scripts for it
            output["data"] = {"text/markdown": ["```{=html}\n", *html, "\n```"]}
    names = re.findall(r"(?m)^(?:def|class) ([A-Za-z]\w*)", code) * ("#| export" in directives)
    anchors = "".join(f'<div id="source-{name}"></div>\n' for name in names)
    kept = [line for line in directives if line.startswith(QUARTO_DIRECTIVES)]
    cell["source"] = "\n".join([*kept, code]).splitlines(keepends=True)
    return [make_cell(f"```{{=html}}\n{anchors}```" if names else ""), cell]


def convert_cells(cells: list[dict]) -> list[dict]:
    is_note = any("parameters" in cell["metadata"].get("tags", []) for cell in cells)
    converted = convert_title_cell("".join(cells[0]["source"]))
    for cell in cells[1:]:
        if cell["cell_type"] != "code":  # Quarto drops the newlines of a source that is one string
            converted.append(make_cell("".join(cell["source"]), cell["cell_type"]))
        elif is_note:
            converted += map(convert_note_output, cell["outputs"])
        else:
            converted += convert_chapter_cell(cell)
    return [
        cell | {"id": f"cell-{index}"} for index, cell in enumerate(converted) if cell["source"]
    ]


if __name__ == "__main__":
    notebook = json.load(sys.stdin.buffer)
    json.dump(notebook | {"cells": convert_cells(notebook["cells"])}, sys.stdout)
