"""Write the API reference into reference/, from the package's numpydoc docstrings."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import griffe

DIRECTORY = Path("reference")
PACKAGES = ("mesa", "ladder", "core")


def walk_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for member in module.modules.values():
        if not member.is_alias:
            yield from walk_modules(member)


def list_definitions(parent: griffe.Object) -> list[griffe.Function | griffe.Class]:
    return [
        member
        for name, member in parent.members.items()
        if not (member.is_alias or name.startswith("_")) and (member.is_function or member.is_class)
    ]


def find_notebook(module: griffe.Module) -> str:
    match = re.search(r"File to edit: (?:\.\./)+(\S+\.ipynb)", module.source)
    return match[1] if match else ""


def get_page_name(module: griffe.Module) -> str:
    return module.parent.path.removeprefix("mesa_lit.")


def format_signature(definition: griffe.Function | griffe.Class) -> str:
    parameters = []
    for parameter in definition.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(
            text[0] == "*" for text in parameters
        ):
            parameters.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default is not None and not stars else ""
        parameters += [f"{stars}{parameter.name}{annotation}{default}"] * (parameter.name != "self")
    if definition.is_class and "NamedTuple" in map(str, definition.bases):
        fields = [
            field for field in definition.attributes.values() if "property" not in field.labels
        ]
        parameters = [f"{field.name}: {field.annotation}" for field in fields]
    start = f"{'class' if definition.is_class else 'def'} {definition.name}("
    end = f") -> {definition.returns}" if definition.is_function and definition.returns else ")"
    line = start + ", ".join(parameters) + end
    if len(line) > 88:
        line = "\n".join([start, *(f"    {parameter}," for parameter in parameters), end])
    return f"```python\n{line.removesuffix('()')}\n```"


def format_item(item: griffe.DocstringElement) -> str:
    name = getattr(item, "name", "")
    annotation = f"`{item.annotation}`" if item.annotation and not name else ""
    description = " ".join(item.description.split())
    return "- " + ": ".join(filter(None, [f"`{name}`" if name else annotation, description]))


def format_docstring(definition: griffe.Object) -> Iterator[str]:
    sections = definition.docstring.parse("numpy", warnings=False) if definition.docstring else []
    for section in sections:
        if section.kind.value == "text":
            yield section.value
        elif section.kind.value == "admonition":
            yield f"**{section.title}**\n\n{section.value.description}"
        elif section.kind.value == "examples":
            yield "**Example**"
            for kind, text in section.value:
                yield f"```python\n{text}\n```" if kind.value == "examples" else text
        else:
            yield f"**{section.kind.value.capitalize()}**"
            yield "\n".join(map(format_item, section.value))


def format_entry(definition: griffe.Function | griffe.Class) -> Iterator[str]:
    module, name = definition.parent, definition.name
    # Quarto's search lists each second-level heading as a result of its own.
    yield f"## `{name}` {{#{module.name}.{name}}}"
    yield f"`from {module.path} import {name}` · [source](../{find_notebook(module)}#source-{name})"
    yield format_signature(definition)
    yield from format_docstring(definition)
    for member in definition.members.values() if definition.is_class else ():
        is_public = member.name == "__call__" or not member.name.startswith("_")
        if is_public and not member.is_alias and member.docstring:
            yield f"### `{name}.{member.name}` {{#{module.name}.{name}.{member.name}}}"
            yield format_signature(member) if member.is_function else ""
            yield from format_docstring(member)


def format_summary(definition: griffe.Object) -> str:
    return (
        " ".join(definition.docstring.value.split("\n\n")[0].split())
        if definition.docstring
        else ""
    )


def format_index(package: griffe.Module, page_names: list[str]) -> Iterator[str]:
    yield "## Everyday names"
    yield "`import mesa_lit` offers these, and loads each module when one of its names is first used."
    for name in map(str, package.exports):
        target = package[name].final_target
        if target.is_function or target.is_class:
            link = f"{get_page_name(target.parent)}.qmd#{target.parent.name}.{name}"
            yield f"- [`{name}`]({link}): {format_summary(target)}"
    yield "## Every public name, by sub-package"
    yield "\n".join(f"- [`mesa_lit.{name}`]({name}.qmd)" for name in page_names)


def write_page(name: str, title: str, blocks: list[str]) -> None:
    front_matter = f'---\ntitle: "{title}"\ntoc-depth: 2\n---'
    (DIRECTORY / f"{name}.qmd").write_text("\n\n".join([front_matter, *blocks]) + "\n", "utf-8")


def write_reference() -> None:
    package, pages = griffe.load("mesa_lit", search_paths=["."]), defaultdict(list)
    for module in sorted([*walk_modules(package[name]) for name in PACKAGES], key=find_notebook):
        for definition in list_definitions(module):
            pages[get_page_name(module)] += format_entry(definition)
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir()
    for name, blocks in pages.items():
        write_page(name, name, blocks)
    write_page("index", "API reference", list(format_index(package, sorted(pages))))


if __name__ == "__main__":
    write_reference()
