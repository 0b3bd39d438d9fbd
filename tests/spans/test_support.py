"""The answer check must not vouch for what an answer made up."""

import json
import random
from datetime import date, timedelta

import pytest

from spanwatch.content.answers.support import find_support

ORDER = {
    "order": "ORD-48213",
    "placed": "2026-11-14T09:32:00Z",
    "items": [{"name": "kettle", "quantity": 3, "price": 24.5}, {"name": "filter", "quantity": 12, "price": 4}],
    "shipping": 6.95,
    "total": 128.45,
    "points": 77,
}
PROMPTS = {
    "en": [
        "You help customers of a shop. Today is 2026-12-14. Returns take 30 days, and gold members get 15% off. "
        "We are open from 9:00 to 17:30 at 25 Mill Lane. Call 555-0142 or write to help@shop.example.",
        "I bought 3 kettles on November 14 for order 48213, and 2 arrived broken. I have been with you for 11 years.",
        json.dumps(ORDER),
        "[]",
    ],
    "zh": [
        "你是商城客服。今天是2026年12月14日。支持七天无理由退货。会员享受15%折扣。营业时间9点到18点。",
        "我11月14日买了3个水壶。订单号48213。有2个是坏的。我住在25号楼。",
        json.dumps({"订单号": "48213", "单价": 24.5, "数量": 3, "实付": 73.5, "积分": 77}, ensure_ascii=False),
        "[]",
    ],
}
SENTENCES = {"en": "Your 3 kettles qualify, so it is {}.", "zh": "您的3个水壶符合条件。结果是{}。"}


def some_day(rng):
    return date(2026, 1, 1) + timedelta(rng.randrange(730))


DETAILS = {
    "dollars": lambda rng: f"${rng.randrange(10, 100)}",
    "yuan": lambda rng: f"{rng.randrange(10, 100)}元",
    "hundreds": lambda rng: f"${rng.randrange(100, 1000)}",
    "cents": lambda rng: f"${rng.randrange(1000, 20000) / 100:.2f}",
    "percent": lambda rng: f"{rng.randrange(10, 100)}%",
    "days": lambda rng: f"{rng.randrange(10, 100)} days",
    "iso date": lambda rng: str(some_day(rng)),
    "month and day": lambda rng: some_day(rng).strftime("%B %d"),
    "chinese date": lambda rng: "{0.month}月{0.day}日".format(some_day(rng)),
    "short id": lambda rng: f"RF-{rng.randrange(10, 1000)}",
    "id": lambda rng: f"BR-{rng.randrange(1000, 10000)}",
}


@pytest.mark.parametrize("language", PROMPTS)
@pytest.mark.parametrize("kind", DETAILS)
def test_at_most_one_in_twenty_random_details_gets_support_from_an_ordinary_prompt(language, kind):
    rng = random.Random(kind)
    details = {DETAILS[kind](rng) for _ in range(200)}
    found = {one: find_support(SENTENCES[language].format(one), PROMPTS[language]) for one in details}
    vouched = [one for one, [support] in found.items() if support.standing != "unsupported"]
    assert len(vouched) <= len(details) / 20, vouched


@pytest.mark.parametrize(
    "detail",
    ["2026-12-03", "$14", "$30", "$25", "$77", "14 days", "30%", "RF-2026", "14:30", "elp@shop.example"],
)
def test_a_detail_is_not_pieced_together_or_taken_from_another_kind(detail):
    assert [one.standing for one in find_support(f"It is {detail}.", PROMPTS["en"])] == ["unsupported"]


@pytest.mark.parametrize(
    ("answer", "working"),
    [
        ("Your 3 kettles at $24.50 come to $73.50.", "24.5 \u00d7 3"),
        ("$128.45 without the $6.95 is $121.50.", "128.45 - 6.95"),
        ("With 15% off, $24.50 is $20.83.", "24.5 - 15%"),
        ("It was about $130.", "128.45, rounded"),
        ("You ordered on November 14, 2026, and have 30 days. Tomorrow is December 15.", "2026-12-14 + 1 day"),
        ("From 9:00 to 17:30 is 510 minutes.", "9:00 to 17:30"),
        ("The code is RMA-48213.", "48213 with a prefix"),
    ],
)
def test_what_is_worked_out_shows_its_working(answer, working):
    last = find_support(answer, PROMPTS["en"])[-1]
    assert (last.standing, last.working) == ("derived", working)


@pytest.mark.parametrize(
    ("answer", "source"),
    [
        ("$45", "The fee is 45 dollars."),
        ("$45", '{"deposit": 45}'),
        ("$45", "kettle,45\nfilter,12"),
        ("45元", "运费：45"),  # noqa: RUF001
        ("30 days", '{"return_window_days": 30}'),
        ("15个工作日", "十五个工作日内到账"),
        ("14 March", "2027-03-14"),
        ("3月14日", "March 14, 2027"),
        ("14.03.2027", "2027/3/14"),
        ("March 14 to 16", '{"from": "2027-03-14", "to": "2027-03-16"}'),
        ("the 14th", "2027-03-14"),
        ("3 PM", "2027-03-14T15:00:00"),
        ("下午3点", "15:00"),
        ("2 PM", "between 2 and 4pm"),
        ("99元", "满99包邮"),
        ("1-800-555-0199", "+1 (800) 555-0199"),
        ("2027", "2027-03-14"),
        ("order 48213", "ORD-48213"),
        ("138 0013 8000", "13800138000"),
        ("$1,234,567.80", "1234567.8"),
    ],
    ids=ascii,
)
@pytest.mark.parametrize("padding", [0, 40_000], ids=["short", "long"])
def test_the_same_detail_is_found_in_any_spelling(answer, source, padding):
    sources = [source, "word " * padding] if "十五" in source or "," in source else ["word " * padding + "\n" + source]
    assert {one.standing for one in find_support(f"So: {answer}.", sources)} == {"quoted"}


def test_what_is_too_costly_to_check_is_neither_vouched_for_nor_blamed():
    table = "\n".join(f"{number},{number * 7 % 90 + 10}" for number in range(30_000))
    answer = "It is $45. " + " ".join(f"Try BR-{number}x." for number in range(900_000, 900_100))
    standings = [one.standing for one in find_support(answer, [table])]
    assert (standings[0], standings[-1], set(standings)) == ("unchecked", "unchecked", {"unchecked", "unsupported"})
