# ruff: noqa: RUF001 (full-width characters are meant)
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.content.languages.tables import LATIN, OTHERS, load, tables_for
from spanwatch.content.results.reduction import reduce_result
from tests.docs import page_text

WORDINGS = tomllib.loads(Path(__file__).with_name("wordings.toml").read_text("utf-8"))
CASES = [(text, label) for label, texts in WORDINGS.items() for text in texts]
FLAGS = ("empty", "failed", "refused", "missing", "pending", "cut")
PAGE = "The kettle holds two litres.\n" * 100


def label_of(value: object) -> str:
    result = reduce_result(value)
    return " ".join(flag for flag in FLAGS if getattr(result, flag)) or "answer"


def test_wordings() -> None:
    assert [(text, label, label_of(text)) for text, label in CASES if label_of(text) != label] == []


def test_wordings_inside_envelopes() -> None:
    def wrapped(text: str) -> str:
        return json.dumps({"result": {"code": 0, "data": {"content": [{"type": "text", "text": text}]}}})

    assert [(text, label) for text, label in CASES if label_of(wrapped(text)) != label] == []


def test_a_document_that_quotes_a_wording_is_an_answer() -> None:
    documents = [f"{PAGE}{text}\n{PAGE}" for text, label in CASES if label != "cut"]
    assert {label_of(document) for document in documents} == {"answer"}


def test_cuts_in_long_text() -> None:
    for mark in WORDINGS["cut"]:
        assert label_of(PAGE + mark) == label_of(f"{PAGE}{mark}\n{PAGE}") == "cut", mark
    assert label_of(f"{PAGE * 4}[... 120 lines omitted ...]\n{PAGE}") == "cut"


@pytest.mark.parametrize(
    ("value", "settled"),
    [
        ({"status": "success", "data": "text"}, True),
        ({"statusCode": 200, "data": {"state": "DONE"}}, True),
        ({"状态": "已完成"}, True),
        ("Статус: Завершено", True),
        ("<status>ok</status>", True),
        (json.dumps({"狀態": "成功", "text": "a" * 70_000}), True),
        ({"status": "success", "data": {"status": 1}}, False),
        ({"status": "success", "job": {"name": "a", "ready": False}}, False),
        ({"status": "shipped"}, False),
        ({"status": "done 3 of 9"}, False),
        ({"status": {"a": "ok"}}, False),
        ("| status |\n|--|\n| ok |", False),
        *(({key: "x"}, False) for key in ("任务状态", "進度", "estado", "statut", "статус", "ステータス", "상태")),
        *((f"{key}：x", False) for key in ("当前状态", "Situação", "État", "Auftragsstatus", "Состояние")),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_status_is_settled_only_if_it_says_so(value: object, settled: bool) -> None:
    result = reduce_result(value)
    assert (result.status, result.settled) == (True, settled)


@pytest.mark.parametrize(
    "template",
    [
        *(
            "错误：连接失败（第{}次尝试）",
            "錯誤：已重試 {} 次",
            "エラー: {}回目の試行",
            "오류: {}번째 시도",
            "Error: intento {} de 9",
        ),
        *("Erro: tentativa {}/9", "Erreur : tentative n°{}", "Fehler: Versuch {} von 9", "Ошибка: Попытка {} из 9"),
        "错误：参数无效（第{}次）",
        '{{"error": "no", "重试次数": {}}}',
        "错误：参数无效\n[循环警告：已经是第 {} 回了]",
    ],
    ids=ascii,
)
def test_counters(template: str) -> None:
    assert reduce_result(template.format(2)).gist == reduce_result(template.format(3)).gist


def test_every_table_is_well_formed() -> None:
    tables = tables_for("…")
    known = {*load("en"), *load("zh")}
    for language in LATIN + OTHERS:
        assert load(language).keys() <= known, language
        assert {"errors", "failed", "refused", "temporary", "empty", "waiting", "cut"} <= load(language).keys()
    for meaning in known - {"counters"}:
        if isinstance(load("en").get(meaning), list):
            for phrase in tables.phrases(meaning):
                assert not phrase.is_whole(" zzz . ")


@settings(derandomize=True)
@given(st.lists(st.sampled_from([text for text, _ in CASES]) | st.text(max_size=3), max_size=6))
def test_flags_never_contradict_each_other(parts: list[str]) -> None:
    result = reduce_result("".join(parts))
    assert result.gist
    assert result.empty + result.failed + result.listing <= 1
    assert result.refused + result.missing <= result.failed
    assert result.refused + result.missing + result.pending <= 1


def test_tables_are_loaded_only_when_needed() -> None:
    program = """
import spanwatch.agent
from spanwatch.content.results.reduction import reduce_result
from spanwatch.content.languages.tables import load
from tests.docs import ROOT
for text in ("Error: no", "\\u9519\\u8bef"):
    print(load.cache_info().currsize)
    reduce_result(text)
print(load.cache_info().currsize)"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert list(map(int, loaded)) == [0, len(LATIN), len(LATIN + OTHERS)]


def test_the_manual_s_examples() -> None:
    labels = {"an answer": "answer", "refused": "failed refused", "temporary": "failed pending", "waiting": "pending"}
    page = page_text("guides/connect/otlp.md#failed-and-empty-results")
    rows = re.findall(r"^\| `(.+)` \| (.+) \|$", page, re.MULTILINE)
    assert rows
    assert [(text, label_of(text)) for text, _ in rows] == [(text, labels.get(word, word)) for text, word in rows]
