"""The artifact-store block."""

import os

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from ratchet.blocks.deployed import is_deployed
from ratchet.blocks.loading import load_block
from ratchet.blocks.plain import PlainFields
from ratchet.errors import InputError
from ratchet.store.s3 import use_credentials
from ratchet.urls import BLOCK, is_url, refuse_credentials


class ArtifactStore(PlainFields, Block):
    """Where Ratchet keeps runs. Give `block:NAME` wherever a store is asked for."""

    _block_type_name = "Ratchet Store"
    _block_type_slug = "ratchet-store"

    url: str = Field(title="URL", description="s3://bucket/prefix, or the absolute path of a folder on the worker.")
    endpoint_url: str | None = Field(None, title="Endpoint URL", description="For an S3 server other than AWS's.")
    region: str | None = Field(None, description="The bucket's region, if the endpoint needs it.")
    access_key_id: SecretStr | None = Field(None, title="Access key ID", description="Default: the worker's own.")
    secret_access_key: SecretStr | None = Field(
        None, title="Secret access key", description="Default: the worker's own."
    )


def resolve_store(location: str | None) -> str | None:
    """The path or URL that a store argument stands for. A block's credentials are put to use, and are not in it."""
    location = location or os.environ.get("RATCHET_STORE")
    if location and location.startswith(BLOCK):
        block = load_block(ArtifactStore, location.removeprefix(BLOCK))
        refuse_credentials(block.endpoint_url or "")
        secrets = {"key": block.access_key_id, "secret": block.secret_access_key}
        options = {name: value.get_secret_value() for name, value in secrets.items() if value}
        place = {"endpoint_url": block.endpoint_url, "client_kwargs": block.region and {"region_name": block.region}}
        location = block.url
        use_credentials(location, {name: value for name, value in (options | place).items() if value})
    if is_deployed() and not (location and (is_url(location) or location.startswith(("/", "~")))):
        raise InputError(
            "A deployed run needs a store that outlives its working folder. Set its store parameter, or RATCHET_STORE "
            "on the worker, to block:NAME, an s3:// URL or an absolute path."
        )
    return location
