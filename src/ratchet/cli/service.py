"""Commands that run Ratchet as a service, on Prefect."""

from pathlib import Path
from typing import Annotated

import typer

from ratchet.errors import InputError

app = typer.Typer()


@app.command()
def up(
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="A folder, an s3:// URL or block:NAME. Default: RATCHET_STORE, else the last one, else ./runs.",
        ),
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The UI's and API's, on loopback.")] = 4200,
    home: Annotated[Path, typer.Option(metavar="DIR", help="For the server's database and the logs.")] = Path(
        ".ratchet"
    ),
    password: Annotated[
        bool, typer.Option("--password", help="Make the UI and API ask for the password in PREFECT_API_AUTH_STRING.")
    ] = False,
) -> None:
    """Start a Prefect server, its UI, a worker and the deployments on this machine."""
    import os

    from ratchet.flows import up
    from ratchet.store.location import open_store
    from ratchet.urls import BLOCK

    store = store or os.environ.get("RATCHET_STORE")
    store = open_store(store).url if store and not store.startswith(BLOCK) else store

    def ready(stores: dict[str, str]) -> None:
        places = " and ".join(dict.fromkeys(stores.values()))
        print(f"Ratchet is up at http://127.0.0.1:{port} and keeps runs in {places}. Ctrl-C stops it.")
        if password:
            print("The UI asks for the password, and other commands need it in PREFECT_API_AUTH_STRING.")
        else:
            print("It has no password, so every account on this machine can run code as you. --password sets one.")
        print(f"For other commands to use it: export PREFECT_API_URL=http://127.0.0.1:{port}/api", flush=True)

    up.serve(home.absolute(), port, store, up.configured_password() if password else None, ready)


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(metavar="NAME", help="The work pool whose workers have Ratchet installed.")],
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The deployments' default store. Default: the last one, else the worker's RATCHET_STORE.",
        ),
    ] = None,
) -> None:
    """Register the deployments and block types on the Prefect server at PREFECT_API_URL."""
    from ratchet.flows import deployments, server

    _require_fit_for_a_parameter(store)
    server.require_configured()
    for name in deployments.deploy(pool, store):
        print(f"Deployed {name} on {pool}.")


@app.command()
def schedule(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run to advance.")],
    cron: Annotated[str | None, typer.Option(metavar="WHEN", help="Such as '0 2 * * *'.")] = None,
    every: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 30m, 6h or 1d.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Such as Europe/Oslo.")] = "UTC",
    iterations: Annotated[int, typer.Option(metavar="N", min=1, help="At each tick.")] = 1,
    recipe: Annotated[
        str | None, typer.Option("--recipe", metavar="RECIPE", help="To start the run from. Default: the run's own.")
    ] = None,
    store: Annotated[str | None, typer.Option(metavar="URL", help="Default: the deployment's.")] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Remove the run's schedules, those made in the UI too.")
    ] = False,
) -> None:
    """Advance a run on a schedule, which replaces any that it has."""
    if [bool(cron), bool(every), remove].count(True) != 1:
        raise InputError("Give one of --cron, --every and --remove.")
    from ratchet.flows import schedules, server
    from ratchet.flows.launch import recipe_from
    from ratchet.store.journal import require_run_name
    from ratchet.urls import refuse_credentials

    require_run_name(run)
    _require_fit_for_a_parameter(store)
    refuse_credentials(recipe or "")
    recipe = str(Path(recipe).absolute()) if recipe and Path(recipe).is_file() else recipe
    when = None if remove else schedules.parse_when(cron, every, timezone)
    server.require_configured()
    if recipe and (not recipe.startswith("/") or Path(recipe).exists()):  # else it may be the worker's
        recipe_from(recipe, ())
    given = {"iterations": iterations, "recipe": recipe, "store": store}
    schedules.schedule(run, when, {name: value for name, value in given.items() if value})
    print(f"'{run}' has no schedule now." if remove else f"'{run}' will advance by {iterations} at each tick.")


def _require_fit_for_a_parameter(store: str | None) -> None:
    from ratchet.urls import BLOCK, is_url, refuse_credentials

    refuse_credentials(store or "")
    if store and not (is_url(store) or store.startswith((BLOCK, "/", "~"))):
        raise InputError(f"A worker would not find '{store}'. Give block:NAME, an s3:// URL or an absolute path.")
