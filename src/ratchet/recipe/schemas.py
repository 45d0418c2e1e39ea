"""The JSON Schema of a `json` reward. Nothing that it refers to is ever fetched."""

import json
from typing import Any

import fsspec
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ratchet.errors import InputError, first_line


def read_schema(location: str) -> dict[str, Any]:
    try:
        with fsspec.open(location, "rt", encoding="utf-8-sig", expand=False) as file:
            schema = json.load(file)
    except Exception as error:  # each kind of URL has errors of its own
        raise InputError(f"Cannot read the JSON Schema {location}: {first_line(error)}.") from None
    if not isinstance(schema, dict):
        raise InputError(f'{location} should hold a JSON Schema, such as {{"type": "object"}}.')
    return schema


def validator_of(schema: dict[str, Any]) -> Validator:
    kind = validator_for(schema, Draft202012Validator) if isinstance(schema.get("$schema"), str) else None
    kind = kind or Draft202012Validator
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise InputError(f"The JSON Schema is not valid at {error.json_path}: {error.message:.200}.") from None
    if kind.VALIDATORS.keys().isdisjoint(schema):
        raise InputError('The JSON Schema has no keyword such as "type" or "properties", so anything would fit it.')
    # jsonschema's default registry downloads what it lacks. An empty one does not.
    registry, root = Registry[Any](), DRAFT202012.detect(schema).create_resource(schema)
    _require_own_references(root, registry.resolver_with_root(root))
    return kind(schema, registry=registry)


def _require_own_references(resource: Resource[Any], resolver: Any) -> None:
    resolver = resolver.in_subresource(resource)
    for key in ("$ref", "$dynamicRef") if isinstance(resource.contents, dict) else ():
        try:
            resolver.lookup(resource.contents.get(key, "#"))
        except Unresolvable:
            raise InputError(
                f"The JSON Schema refers to '{resource.contents[key]}', which is not within it. Nothing is fetched, so "
                "put that part under $defs."
            ) from None
    for each in resource.subresources():
        _require_own_references(each, resolver)
