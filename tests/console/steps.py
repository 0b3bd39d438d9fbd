"""What the tests of the console do again and again."""

import time

from typer.testing import CliRunner

from spanwatch.cli import app
from spanwatch.testing import Trace

QUICK = "[runs]\ngrace_seconds = 0.2\n"
TOKENS = """
[server.tokens]
agent = "sender"
reader = "looker"
operator = "doer"
named.Ann = { role = "operator", token = "anns-own" }
"""


def looping(turns, agent="shop", tool="search", **options):
    trace = Trace(agent, start=time.time() - 2 * turns, **options)
    for _ in range(turns):
        trace.turn(tool, {"order": 7}, ["Order 17", "Order 70"])
    return trace


def output(server, *args):
    """What a command prints. It runs in this process, which has done its imports already."""
    done = CliRunner().invoke(app, args, env={"SPANWATCH_URL": server.url}, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def order(page, button, **fields):
    page.get_by_role("main").get_by_role("button", name=button, exact=True).first.click()
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(value)
    dialog.get_by_role("button", name=button, exact=True).click()
    return dialog


def sign_in(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.get_by_role("button", name="Sign in").click()
