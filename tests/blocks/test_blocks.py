"""Blocks as Python saves them, as the UI's form does, and as an earlier version did."""

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import BlockDocumentCreate, BlockSchemaCreate

from ratchet import load_recipe
from ratchet.blocks.endpoint import InferenceEndpoint, attach_endpoint
from ratchet.blocks.plain import register
from ratchet.blocks.store import ArtifactStore, resolve_store
from ratchet.urls import credentials


@pytest.mark.parametrize("kind", [ArtifactStore, InferenceEndpoint])
def test_the_form_gets_plain_fields_and_python_keeps_none(kind):
    fields = kind.model_json_schema()["properties"]
    assert all(field.get("type") == "string" and field.get("default", "") == "" for field in fields.values())
    for blank in (None, "", " \n"):
        block = kind(url=" x\n", **dict.fromkeys(fields.keys() - {"url"}, blank))
        assert [getattr(block, name) for name in fields] == ["x", *[None] * (len(fields) - 1)]


def test_white_space_around_a_blocks_name_and_values_is_dropped(prefect, recipe):
    keys = {"access_key_id": "id\n", "secret_access_key": " key "}
    ArtifactStore(url="s3://b/x\n", endpoint_url="http://127.0.0.1:1\n", region="eu \n", **keys).save("spaced")
    assert resolve_store("block: spaced") == "s3://b/x"
    place = {"endpoint_url": "http://127.0.0.1:1", "client_kwargs": {"region_name": "eu"}}
    assert credentials["s3://b/x/"] == {"key": "id", "secret": "key"} | place

    ArtifactStore(url="s3://b/x", endpoint_url=None, access_key_id=None).save("spaced", overwrite=True)
    emptied = ArtifactStore.load("spaced")
    assert (emptied.endpoint_url, emptied.region, emptied.access_key_id) == (None, None, None)

    InferenceEndpoint(url="http://127.0.0.1:1\n").save("spaced")
    overrides = ["generate.engine=vllm", "generate.vllm.block=spaced"]
    assert attach_endpoint(load_recipe(recipe, overrides)).generate.vllm.url == "http://127.0.0.1:1"


def test_a_block_with_nulls_from_an_earlier_version_loads_and_is_given_the_plain_form(prefect):
    InferenceEndpoint.register_type_and_schema()
    fields = InferenceEndpoint.model_json_schema()
    fields["properties"]["api_key"] = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    with get_client(sync_client=True) as client:
        kind = client.read_block_type_by_slug(InferenceEndpoint.get_block_type_slug())
        schema = client.create_block_schema(BlockSchemaCreate(fields=fields, block_type_id=kind.id))
        for name, key in {"keyless": None, "keyed": "hunter2"}.items():
            data = {"url": "http://127.0.0.1:1", "api_key": key}
            client.create_block_document(
                BlockDocumentCreate(name=name, data=data, block_schema_id=schema.id, block_type_id=kind.id)
            )
        assert InferenceEndpoint.load("keyless").api_key is None

        register(InferenceEndpoint)
        for name, rest in {"keyless": {}, "keyed": {"api_key": "hunter2"}}.items():
            stored = client.read_block_document_by_name(name, kind.slug)
            assert stored.data == {"url": "http://127.0.0.1:1"} | rest
            assert "anyOf" not in str(stored.block_schema.fields)
