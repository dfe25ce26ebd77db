"""Serves the FastAPI recipe, and buys from it."""

import json

from .recipes import until_listening
from .server import free_port
from .web import fetch

TOKEN = {"Authorization": "Bearer demo-token"}


def start_fastapi(python, folder, count=2):
    ports = [free_port() for _ in range(count)]
    for port in ports:
        python("-m", "uvicorn", "wallet:app", "--port", port, "--log-level", "warning", cwd=folder)
    return [until_listening(port) for port in ports]


def post(port, key):
    status, body = fetch(port, "POST", "/buy", {**TOKEN, "Idempotency-Key": str(key)})
    return status, json.loads(body or "{}")
