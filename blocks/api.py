"""Whether the configured Prefect server can be used."""

import httpx
from prefect.client.orchestration import get_client
from prefect.settings import get_current_settings

from ratchet.errors import InputError, first_line


def require_reachable() -> None:
    """Prefect's health check would not do, since it asks for no password."""
    client, api = get_client(sync_client=True), get_current_settings().api
    server = f"Prefect server at {client.api_url.host}"
    try:
        client.hello()
    except Exception as error:  # a bad address or certificate has errors of its own
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.UNAUTHORIZED:
            if api.auth_string:
                raise InputError(f"The {server} refuses the password in PREFECT_API_AUTH_STRING.") from None
            or_key = ", or refuses the key in PREFECT_API_KEY" if api.key else ""
            raise InputError(f"The {server} needs a password in PREFECT_API_AUTH_STRING{or_key}.") from None
        raise InputError(
            f"Cannot reach the {server}: {first_line(error)}. "
            "Start it, or unset PREFECT_API_URL to let Ratchet start its own."
        ) from None
