"""A settings file that is half saved is not taken for the new settings."""

import pytest

from spanwatch.settings.reloading import SettingsFile

OLD = """# ours
shadow = false
[[policy]]
agent = "poller"
max_action = "notify"

[detectors.budget]
run = { usd = 10 }
[[policy]]
agent = "批处理"
max_action = "record"
[runs]
idle_seconds = 900
"""
EDITS = {
    "none": OLD,
    "a value": OLD.replace("usd = 10", "usd = 25"),
    "a rule added": OLD.replace("\n[detectors", '[[policy]]\nagent = "new"\nmax_action = "notify"\n[detectors'),
    "a rule deleted": OLD.replace('[[policy]]\nagent = "poller"\nmax_action = "notify"\n', ""),
    "Windows": "\ufeff" + OLD.replace("\n", "\r\n"),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "spanwatch.toml").write_text(OLD)
    return SettingsFile(tmp_path / "spanwatch.toml")


def looks(file, count):
    return [file.changed() for _ in range(count)]


@pytest.mark.parametrize("edit", EDITS)
def test_a_save_that_stalls_at_any_line_is_taken_up_only_when_it_is_whole(edit, file):
    whole = EDITS[edit].encode()
    for cut in [at + 1 for at, byte in enumerate(whole[:-1]) if byte == ord("\n")] + [len(whole) - 3]:
        file.path.write_bytes(whole[:cut])
        assert not any(looks(file, 30)), whole[:cut]
    file.path.write_bytes(whole)
    assert looks(file, 3) == [False, edit != "none", False]


def test_the_last_table_can_be_deleted(file):
    file.path.write_text(OLD.partition("[runs]")[0])
    assert looks(file, 100).count(True) == 1


def test_a_file_of_other_settings_is_taken_up_at_once(file):
    file.path.write_text("[limits]\nlisteners = 5")
    assert looks(file, 2) == [False, True]
