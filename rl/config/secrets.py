"""Keeping credentials out of what a run saves and uploads."""

import os
import re
from typing import Any

_NAME = r"(?:api_?key|access_?key|secret_?key|private_?key|token|secret|passw(?:or)?d|credentials?"
_NAME += r"|authorization)"
_SECRET_KEY = re.compile(rf"(?:^|_){_NAME}$", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"({_NAME}[\"']?\s*[:=]\s*)(?!(?:true|false|null)$)\S[^\n]*", re.IGNORECASE)
_BEARER = re.compile(r"(?<=\bbearer )\s*[\w.~+/=-]{8,}", re.IGNORECASE)
_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*-----|\Z)", re.DOTALL)


def _environment() -> dict[str, str]:
    """Maps the value of each environment variable that is named like a credential to its name."""
    named = re.compile(rf"{_NAME}|_KEY$", re.IGNORECASE)
    return {value: name for name, value in os.environ.items() if len(value) >= 8 and named.search(name)}


def scrubbed_text(text: str) -> str:
    for value in _environment():
        text = text.replace(value, "[redacted]")
    text = _PRIVATE_KEY.sub("[redacted]", _IN_URL.sub("[redacted]", _BEARER.sub("[redacted]", text)))
    return _ASSIGNMENT.sub(r"\1[redacted]", text)


def scrubbed_config(value: Any, key: str = "") -> Any:
    """A config to save: each credential becomes a reference to its environment variable, or else `???`."""
    if isinstance(value, dict):
        return {name: scrubbed_config(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [scrubbed_config(item, key) for item in value]
    if not isinstance(value, str):
        return value
    plain = text = value.replace("${", r"\${")
    for secret, name in _environment().items():
        text = text.replace(secret, f"${{oc.env:{name}}}")
    is_secret = _SECRET_KEY.search(key) or _IN_URL.search(text) or _BEARER.search(text)
    return "???" if text == plain and is_secret else text
