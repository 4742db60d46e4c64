"""The `edit` command. Its imports are lazy, so that `--help` and errors come at once."""

import atexit
import ctypes
import gc
import json
import platform
import shlex
import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.prompt import Prompt

import untilt
from untilt import processes
from untilt.errors import UntiltError
from untilt.progress import console as errors
from untilt.report import terminal
lazy from untilt.data.source import BUNDLED_PREFIX
lazy from untilt.recipes import preview as previewing
lazy from untilt.recipes.estimate import estimate
lazy from untilt.recipes.folder import fresh_run_folder
lazy from untilt.recipes.recipe import bundled_recipe, bundled_recipes
lazy from untilt.recipes.starter import write_starter

app = typer.Typer(
    help="Find a bias in a model, remove it with a small edit, and prove the result on held-out data.",
    epilog="Exit codes: 0 done, 2 bad input, 3 the edit harmed the model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
output = Console()

RecipeFile = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or bundled:NAME.")]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `edit apply` wrote.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. By default, a new one under runs/.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in bias.fit.limit=200 or edits.0.alpha=2."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier run in the run folder.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let code that comes with the model run.")]
OtherModel = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="Where the model is, if not where the recipe says.")
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="Where to load the model, if not where the recipe says."),
]
AnyWeights = Annotated[bool, typer.Option("--any-weights", help="Accept a model that the edit was not fitted on.")]


class Format(StrEnum):
    hf = "hf"
    peft = "peft"
    gguf = "gguf"


@app.command()
def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    data: Annotated[str, typer.Argument(metavar="FILE", help="Your examples: a file, a folder or a hub data set.")],
    out: Annotated[Path, typer.Option(metavar="RECIPE", help="Where to write the recipe.")] = Path("recipe.yaml"),
    kind: Annotated[
        str | None, typer.Option("--kind", metavar="KIND", help="The kind of bias, if the file could be two.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a recipe that is there.")] = False,
    trust: Trust = False,
) -> None:
    """Recognise a file of examples, and write a recipe for it.

    untilt.schema.json is written beside it, for editors.
    """

    def ask(kinds: list[str]) -> str:
        return Prompt.ask("The file could be either kind. Which is it?", choices=kinds, console=errors)

    asking = ask if sys.stdin.isatty() else None
    _say(write_starter(model, data, out, kind=kind, ask=asking, force=force, trust_remote_code=trust).rstrip())
    errors.print(terminal.plain(f"Wrote {out}. Next: edit apply {shlex.quote(str(out))}"), soft_wrap=True)


@app.command()
def preview(
    recipe: RecipeFile,
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many examples.")] = 3,
    overrides: Overrides = None,
    trust: Trust = False,
) -> None:
    """Print the first examples exactly as the model will see them. No weights are loaded."""
    for text in previewing.preview(untilt.Recipe.read(recipe, overrides or ()), count, trust):
        _say(text)


@app.command()
def measure(
    recipe: RecipeFile, out: Out = None, overrides: Overrides = None, force: Force = False, trust: Trust = False
) -> None:
    """Score the unedited model on the recipe's test examples.

    Writes report.json, report.html and the resolved recipe.yaml.
    """
    _carry_out("measure_recipe", recipe, out, overrides, force, trust)


@app.command()
def locate(
    recipe: RecipeFile, out: Out = None, overrides: Overrides = None, force: Force = False, trust: Trust = False
) -> None:
    """Show which heads, MLPs and layers carry the bias, and suggest a recipe.

    Writes locate.json, report.html and the suggested recipe.yaml.
    """
    _carry_out("locate_recipe", recipe, out, overrides, force, trust)


@app.command()
def apply(
    recipe: RecipeFile,
    out: Out = None,
    overrides: Overrides = None,
    force: Force = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe, and estimate memory and time.")] = False,
    trust: Trust = False,
) -> None:
    """Fit the recipe's edits, and compare the model before and after.

    Writes edit.safetensors, report.json, report.html and the resolved recipe.yaml.
    """
    if dry_run:
        _say(str(estimate(untilt.Recipe.read(recipe, overrides or ()), trust)))
        return
    _carry_out("apply_recipe", recipe, out, overrides, force, trust).check_guard()


@app.command()
def export(
    folder: RunFolder,
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    format: Annotated[
        Format,
        typer.Option(help="hf: a checkpoint. peft: a LoRA adapter. gguf: a file for llama.cpp and Ollama."),
    ] = Format.hf,
    ignore_guard: Annotated[bool, typer.Option("--ignore-guard", help="Export even if the guard failed.")] = False,
    model: OtherModel = None,
    device: Device = None,
    any_weights: AnyWeights = False,
    trust: Trust = False,
) -> None:
    """Write the edited model as a checkpoint or adapter that loads without untilt."""
    run = untilt.Run.open(folder)
    run.check_export(to, format=format.value, ignore_guard=ignore_guard)
    loaded = run.load_model(model, trust, device=device, in_memory=True)
    exported = run.export(to, loaded, format=format.value, any_weights=any_weights, ignore_guard=ignore_guard)
    _say(
        f"Wrote {to} and read it back. Its logits are within {exported.rounding:.1e} of the edited model's, "
        f"which differ from the unedited model's by up to {exported.effect:.2g}. {exported.note}".strip()
    )


@app.command()
def generate(
    folder: RunFolder,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="COUNT", help="The longest reply.")] = 40,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    model: OtherModel = None,
    device: Device = None,
    any_weights: AnyWeights = False,
    trust: Trust = False,
) -> None:
    """Show the model's greedy reply before and after the edit."""
    run = untilt.Run.open(folder)
    loaded = run.load_model(model, trust, device=device)
    replies = run.generate(prompt, loaded, max_new_tokens=max_new_tokens, chat=chat, any_weights=any_weights)
    for when, reply in zip(("before", "after"), replies, strict=True):
        _say(f"{when + ':':<8}{reply.strip()}")


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The one to print.")] = None) -> None:
    """List the bundled recipes, or print one to start from."""
    if name is not None:
        print(bundled_recipe(name).read_text(encoding="utf-8"), end="")
        return
    for own, file in bundled_recipes().items():
        _say(f"{BUNDLED_PREFIX + own:<28}{file.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors and validators."""
    print(json.dumps(untilt.Recipe.model_json_schema(), indent=2))


def _carry_out(
    job: str, recipe: str, out: Path | None, overrides: list[str] | None, force: bool, trust: bool
) -> "untilt.Run":
    plan = untilt.Recipe.read(recipe, overrides or ())

    name = Path(recipe.removeprefix(BUNDLED_PREFIX)).stem
    with nullcontext(out or Path()) if out or processes.rank() else fresh_run_folder(name) as folder:
        run = getattr(untilt, job)(plan, None if processes.rank() else folder, force=force, trust_remote_code=trust)
    terminal.show(run.report, output)
    _say(f"Report: {folder / 'report.html'}")
    if "suggestion" in run.report:
        _say(f"{run.report['suggestion']}\nNext: edit apply {shlex.quote(str(folder / 'recipe.yaml'))}")
    return run


def _say(text: str) -> None:
    output.print(terminal.plain(text), soft_wrap=True)


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and faulting them in again costs a fifth of a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        for parameter in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(parameter, 2**29)


def main() -> None:
    reuse_freed_memory()
    # Collecting garbage would take a good part of the time of the imports, and of the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    processes.share_work()
    output.quiet = errors.quiet = processes.rank() > 0  # the first process speaks for all
    try:
        app()
    except (UntiltError, OSError) as error:
        errors.quiet = False
        errors.print(terminal.plain(f"Error: {error}", "red"), soft_wrap=True)
        sys.exit(getattr(error, "exit_code", 1))
