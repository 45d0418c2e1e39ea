"""Commands that run one stage over plain files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ratchet.cli.blocks import with_endpoint
from ratchet.cli.options import AsJson, InputFile, Model, OutputFile, Overrides, Rewards, StoreOfRuns, rewards_from
from ratchet.errors import InputError

if TYPE_CHECKING:
    from ratchet.offline.result import Result
    from ratchet.preflight.unused import Command, Rule
    from ratchet.recipe import Recipe

app = typer.Typer()


@app.command()
def blend(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Files of prompts, or hub datasets' names.")],
    output: OutputFile,
    weights: Annotated[
        list[float] | None, typer.Option("--weight", metavar="W", help="A file's share. Give one for each file.")
    ] = None,
    overrides: Overrides = None,
    store: StoreOfRuns = None,
) -> None:
    """Mix files of prompts into one. With no weights, every row comes once."""
    from ratchet.offline.blend import blend_files

    if weights and len(weights) != len(files):
        raise InputError(f"Give one --weight for each of the {len(files)} files, not {len(weights)}.")
    shares = [f"data.sources.{index}.weight={weight}" for index, weight in enumerate(weights or ())]
    _report(
        blend_files(_recipe(context, store, "blend", files, [*shares, *(overrides or ())]), output),
        f"written to {output}",
    )


@app.command()
def generate(
    context: typer.Context,
    file: InputFile,
    model: Model,
    output: OutputFile,
    overrides: Overrides = None,
    store: StoreOfRuns = None,
) -> None:
    """Sample responses to a file's prompts."""
    from ratchet.offline.generate import generate_file

    _report(
        generate_file(_recipe(context, store, "generate", [file], overrides, model=model), output),
        f"written to {output}",
    )


@app.command()
def score(
    context: typer.Context,
    file: InputFile,
    output: OutputFile,
    rewards: Rewards = None,
    overrides: Overrides = None,
    store: StoreOfRuns = None,
) -> None:
    """Give a file's responses their rewards."""
    from ratchet.offline.score import score_file

    _report(
        score_file(_recipe(context, store, "score", [file], overrides, score=_score(rewards)), output),
        f"written to {output}",
    )


@app.command()
def select(
    context: typer.Context,
    file: InputFile,
    output: OutputFile,
    method: Annotated[
        str,
        typer.Option(
            "--method", metavar="METHOD", help="best_of_n, conditional, pairs, groups, rloo or FILE.py:CLASS."
        ),
    ] = "best_of_n",
    overrides: Overrides = None,
    store: StoreOfRuns = None,
) -> None:
    """Keep the scored responses that are worth training on."""
    from ratchet.offline.select import select_file

    _report(
        select_file(_recipe(context, store, "select", [file], overrides, select={"method": method}), output),
        f"written to {output}",
    )


@app.command()
def train(
    context: typer.Context,
    file: InputFile,
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    store: StoreOfRuns = None,
    validation: Annotated[
        str | None, typer.Option(metavar="FILE", help="Held-out rows like those of the first file, to measure on.")
    ] = None,
    validate_every: Annotated[
        int | None, typer.Option(metavar="STEPS", min=1, help="How often to measure. Defaults to every epoch.")
    ] = None,
) -> None:
    """Train a model on a file's responses, conversations, pairs or advantages."""
    from ratchet.offline.train import Validation, train_file

    held_out: dict[str, Any] = {} if validation is None else {"evaluate": {"sources": [{"path": validation}]}}
    recipe = _recipe(context, store, "train", [file], overrides, model=model, **held_out)
    for source in recipe.evaluate.sources if held_out else ():
        if "columns" not in source.model_fields_set:
            source.columns = recipe.data.sources[0].columns
    asked = Validation(is_required=bool(held_out), every=validate_every)
    _report(train_file(recipe, output, overrides or (), asked), f"trained into {output}")


@app.command()
def evaluate(
    context: typer.Context,
    file: InputFile,
    model: Model,
    rewards: Rewards = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="Save the scored responses to a .jsonl or .parquet file."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="M", help="Another model. Test whether --model is better, as the gate does.")
    ] = None,
    store: StoreOfRuns = None,
) -> None:
    """Measure a model on a file's prompts, or compare two."""
    from ratchet.cli import show_evaluation
    from ratchet.offline.evaluate import evaluate_files
    from ratchet.recipe import load_settings

    if against == "":
        raise InputError("--against is empty. Give a Hugging Face hub name, or a folder.")
    flagged, idle = ["score.rewards"] * bool(rewards), [(not against, "evaluate.risk", "without --against")]
    recipe = _recipe(context, store, "evaluate", [file], overrides, flagged, idle, model=model, score=_score(rewards))
    against = against and _with_runs(context, store, load_settings({"model": against}, ())).model
    figures = evaluate_files(recipe, output, against)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        show_evaluation.evaluation(figures)


def _recipe(
    context: typer.Context,
    store: str | None,
    command: "Command",
    files: list[str],
    overrides: list[str] | None,
    flagged: Sequence[str] = (),
    idle: Sequence["Rule"] = (),
    **settings: Any,
) -> "Recipe":
    """`flagged` are keys that the user has set by another option than --set."""
    from ratchet.preflight.fit import with_user_code
    from ratchet.preflight.unused import warn_of_unused
    from ratchet.recipe import load_settings
    from ratchet.recipe.limits import require_workable_sizes

    recipe = load_settings({"data": {"sources": [{"path": file} for file in files]}, **settings}, overrides or ())
    if len(recipe.data.sources) != len(files):
        raise InputError("Give the files as arguments. --set can change a source, as in data.sources.0.limit=100.")
    if "model" in settings and not recipe.model:
        raise InputError("--model is empty. Give a Hugging Face hub name, or a folder.")
    require_workable_sizes(recipe, is_loop=False)
    if command in ("select", "train"):
        recipe = with_user_code(recipe)
    recipe = _with_runs(context, store, recipe)
    if command != "train":  # which must first see the file's loss
        warn_of_unused(recipe, command, [*flagged, *(overrides or ())], *idle)
    return with_endpoint(recipe) if settings.keys() & {"model", "score"} else recipe


def _with_runs(context: typer.Context, store: str | None, recipe: "Recipe") -> "Recipe":
    """With what it names by `run:`, until the command ends."""
    from ratchet.flows.stores import store_from
    from ratchet.preflight.references import fetched
    from ratchet.recipe.references import namings

    return context.with_resource(fetched(recipe, store_from(store)))[0] if any(namings(recipe)) else recipe


def _score(rewards: list[str] | None) -> dict[str, Any]:
    return {"rewards": rewards_from(rewards or ["math"])}


def _report(result: "Result", what: str) -> None:
    print(result.describe(what))
