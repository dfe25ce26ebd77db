"""The FastAPI recipe on other databases, and with its commit after the response."""

import pytest

from tests.support.fastapi_recipe import post, start_fastapi
from tests.support.recipes import SET_UPS, run_trial, save


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("scope", ["function", "request"])
@pytest.mark.parametrize("kind", ["mysql", "postgres"])
def test_twenty_purchases(request, kind, scope, set_up, python, run_python, locks, tmp_path):
    url = request.getfixturevalue(kind).url.replace("/bank", "/game")
    changes = [("sqlite:///game.db", url), ('scope="function"', f'scope="{scope}"')]
    save("fastapi.md", tmp_path, request.getfixturevalue("server").url, set_up, changes)
    run_python("wallet.py")
    ports = start_fastapi(python, tmp_path)
    run_trial(lambda order, process: post(ports[process], order)[1], locks, url, set_up)
