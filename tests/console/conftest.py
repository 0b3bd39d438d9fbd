from collections.abc import Iterator

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

from tests.support.programs import require
from tests.support.server import Server
from tests.transcripts.making import RECORDING

expect.set_options(timeout=60_000)

# A page updates itself every two seconds, and many tests wait for that.
UPDATE_SOONER = """{
  const later = setTimeout;
  window.setTimeout = (job, ms, ...rest) => later(job, job.name === "stayLive" ? 400 : ms, ...rest);
}"""


# Not for the whole test run: while Playwright is up, its thread has an event loop running.
@pytest.fixture(scope="package")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"))


@pytest.fixture(scope="package")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A server that records, for tests that look only at an agent, a session or a run of their own."""
    server = Server(tmp_path_factory.mktemp("shared"), config=RECORDING)
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """Fails the test if a script breaks, or the content policy has to refuse anything."""
    faults: list[object] = []
    with browser.new_context() as context:
        context.add_init_script(UPDATE_SOONER)
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []
