import tomllib
from pathlib import Path

import pytest

from spanwatch.content.answers.ending import ending_of

ENDINGS = tomllib.loads(Path(__file__).with_name("endings.toml").read_text("utf-8"))


@pytest.mark.parametrize("language", ENDINGS)
def test_each_reply_shows_its_ending(language):
    expected = {reply: ending for ending, replies in ENDINGS[language].items() for reply in replies}
    assert {reply: ending_of(reply) for reply in expected} == expected
