"""Hiding what looks like a secret in settings that are about to be saved or sent."""

import re
from typing import Any

SECRET_NAME = re.compile(r"(key|token|secret|passw(or)?d|auth(orization)?|credentials?)$", re.I)
COLUMN_NAME = re.compile(r"(prompt|answer|response|chosen|rejected|messages|reward|stats)_key")
URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s=]+=\S*")


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: "***" if _is_secret(str(key), entry) else without_secrets(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [without_secrets(entry) for entry in value]
    return URL_SECRETS.sub("", value) if isinstance(value, str) and "://" in value else value


def _is_secret(key: str, value: Any) -> bool:
    if key in ("env", "headers") and isinstance(value, dict):
        return bool(value)
    return isinstance(value, str | list | dict) and bool(SECRET_NAME.search(key)) and not COLUMN_NAME.fullmatch(key)
