"""Blocks that are safe to edit in Prefect's form, which erases `X | None` fields when it is opened a second time."""

from typing import Any

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import BlockDocumentUpdate
from pydantic import BaseModel, GetJsonSchemaHandler, SecretStr, field_validator


class PlainFields(BaseModel):
    """An optional field is plain text on the server and in the form. In Python, a blank one is None."""

    @field_validator("*", mode="before")
    @classmethod
    def _stripped(cls, value: Any) -> Any:
        value = value.get_secret_value() if isinstance(value, SecretStr) else value
        return (value.strip() or None) if isinstance(value, str) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        for field in handler.resolve_ref_schema(schema)["properties"].values():
            if "anyOf" in field:
                field |= field.pop("anyOf")[0]
                del field["default"]
        return schema

    def model_dump(self, **options: Any) -> dict[str, Any]:
        dumped = super().model_dump(**options)
        # The form refuses null as text, and a field that was left out would keep the value that it had.
        is_being_saved = (options.get("context") or {}).get("include_secrets")
        return {name: "" if value is None and is_being_saved else value for name, value in dumped.items()}


def register(kind: type[Block]) -> None:
    """A saved block keeps the form that it was saved with, so those of earlier versions are moved to this one."""
    kind.register_type_and_schema()
    with get_client(sync_client=True) as client:
        for saved in client.read_block_documents_by_type(kind.get_block_type_slug()):
            fields = saved.block_schema.fields["properties"] if saved.block_schema else {}
            if any("anyOf" in field for field in fields.values()):
                data = {name: value for name, value in saved.data.items() if value is not None}
                moved = BlockDocumentUpdate(data=data, block_schema_id=kind._block_schema_id, merge_existing_data=False)
                client.update_block_document(saved.id, moved)
