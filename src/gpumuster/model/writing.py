"""Frozen values as the plain ones of a file."""

from typing import Any

import attrs


def plain(value: Any) -> Any:
    """Return mappings and lists, without the fields that are empty or as by default."""
    if attrs.has(type(value)):
        fields = ((field, getattr(value, field.name)) for field in attrs.fields(type(value)))
        return {field.name: plain(own) for field, own in fields if own not in (field.default, {}, ())}
    if isinstance(value, dict):
        return {key: plain(own) for key, own in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple) else value


def listed(value: Any) -> Any:
    """Return the value with lists for its tuples, as JSON has them."""
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    return list(map(listed, value)) if isinstance(value, list | tuple) else value
