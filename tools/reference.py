"""Writes the recipe and command references from the code. A test fails while they are out of date."""

import json
from pathlib import Path

import typer

import untilt
from untilt.cli import app
from untilt.data.source import Source
from untilt.locators.locate import Locate
from untilt.methods import METHODS
from untilt.model.loading import Checkpoint
from untilt.recipes.examples import BiasSection, kinds
from untilt.settings import tag

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by tools/reference.py. Change the code's docstrings, and run that. -->"
SECTIONS = {"Checkpoint": "model", "Source": "source", "Guard": "guard", "Locate": "locate"}
TYPES = {
    "null": "nothing",
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "`true`, `false`",
    "object": "map",
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def table(*rows):
    header, *body = (f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in rows)
    return "\n".join([header, "| --- " * len(rows[0]) + "|", *body])


def code(value):
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def type_of(schema):
    if "discriminator" in schema:
        return {"kind": "[bias](#bias)", "method": "[edit](#edits)"}[schema["discriminator"]["propertyName"]]
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(type_of(one) for one in schema["anyOf"] if one.get("type") != "null"))
    if "$ref" in schema:
        return "[{0}](#{0})".format(SECTIONS[schema["$ref"].rpartition("/")[2]])
    if "enum" in schema or "const" in schema:
        return ", ".join(map(code, schema.get("enum") or [schema["const"]]))
    if schema["type"] == "array":
        inner = type_of(schema["items"])
        return f"list of ({inner})" if "," in inner else f"list of {inner}"
    bounds = (f"{sign} {schema[key]}" for key, sign in BOUNDS.items() if key in schema)
    named = "head" if isinstance(schema["type"], list) else TYPES[schema["type"]]
    return f"{named} {' and '.join(bounds)}".strip()


def default_of(schema):
    value = schema.get("default")
    value = value.get("path") if isinstance(value, dict) else value
    return "" if value in (None, []) else code(value)


def section(heading, settings, *more):
    schema = settings.model_json_schema()
    rows = [
        (
            code(key),
            type_of(one),
            "required" if key in schema.get("required", ()) else default_of(one),
            settings.model_fields[key].description,
        )
        for key, one in schema["properties"].items()
        if key not in ("kind", "method")
    ]
    return "\n\n".join(
        [heading, " ".join([schema["description"], *more]), table(("Key", "Value", "Default", "Meaning"), *rows)]
    )


def recipe_page():
    yield section(
        "# Recipe keys", untilt.Recipe, "In Python, the keys of a bias, a method or the guard are its arguments."
    )
    yield section("## model", Checkpoint, "A bare text is its `name`.")
    yield section("## source", Source, "A bare text is its `path`. [Data](../data.md) describes the files.")
    yield section("## bias", BiasSection, "`kind` is one of the following, each with further keys.")
    for bias in kinds():
        yield section(f"### {bias.kind()}", bias.options_class, f"[More](../biases.md#{bias.kind()}).")
    yield (
        "## edits\n\nEach has a `method`, and may have a [`bias`](#bias) of its own. A bare text is the method's name. "
        "[Methods](../methods.md) says how they work."
    )
    for method in METHODS:
        yield section(f"### {tag(method, 'method')}", method)
    yield section("## guard", untilt.Guard, "[More](../recipes.md#the-guard).")
    yield section("## locate", Locate, "[More](../locate.md).")


def spelt(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar
    value = parameter.metavar or parameter.name.upper() * (not parameter.is_flag)
    return f"{' / '.join([*parameter.opts, *parameter.secondary_opts])} {value}".strip()


def commands_page():
    group = typer.main.get_command(app)
    yield "# Commands\n\n`untilt` and `python -m untilt` are other names for `edit`."
    yield "[Recipes and runs](../recipes.md#exit-codes) lists the exit codes."
    for name, command in group.commands.items():
        usage = [spelt(one) for one in command.params if one.required or one.param_type_name == "argument"]
        yield f"## {name}\n\n`{' '.join(['edit', name, *usage])}`\n\n{command.help}"
        rows = [
            (code(spelt(one)), "" if one.default in (None, False) else code(one.default), one.help)
            for one in command.params
        ]
        if rows:
            yield table(("", "Default", "Meaning"), *rows)


def pages():
    made = {"recipe.md": recipe_page(), "commands.md": commands_page()}
    return {FOLDER / name: "\n\n".join([*parts, NOTICE]) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
