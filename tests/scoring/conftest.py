import socket

import pytest


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """`datasets` swallows the errors of its own requests, so each attempt is noted as well as refused."""
    attempts = []

    def refuse(host, *_, **__):
        attempts.append(host)
        raise OSError("A test of scoring asked for the network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert attempts == []
