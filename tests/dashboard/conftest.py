"""One real server, and one browser profile, for all the dashboard's tests."""

import shutil
import socket
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from browsing import settle

from attnres_lens.cli import launch


@pytest.fixture(scope="session")
def site(chromium, tmp_path_factory):
    """The server, which shows `site.folder`. Neither it nor its pages may reach beyond the loopback address."""
    folder = tmp_path_factory.mktemp("site") / "runs"
    with socket.socket() as probe:
        probe.bind((launch.HOST, 0))
        port = probe.getsockname()[1]
    with (
        launch.dashboard(folder, port, browser=False) as server,
        chromium.new_context(viewport={"width": 1400, "height": 1300}) as context,
    ):
        assert launch.wait_until_up(server, port)
        context.set_default_timeout(60_000)
        hosts = set()
        context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield SimpleNamespace(folder=folder, url=f"http://{launch.HOST}:{port}", context=context)
        assert hosts - {None} == {launch.HOST}
        connections = psutil.Process(server.pid).net_connections()
        assert {connection.laddr.ip for connection in connections} == {launch.HOST}


@pytest.fixture
def visit(site):
    """`visit("mixing", run=["a", "b"])` opens that page in the test's own tab. `site.folder` is deleted afterwards."""
    try:
        with site.context.new_page() as page:

            def go(path, **query):
                page.goto(f"{site.url}/{path}?{urlencode(query, doseq=True)}")
                return page

            yield go
            settle(page)
    finally:
        shutil.rmtree(site.folder, ignore_errors=True)
