"""Finds e-mail addresses, and phone, card and identity numbers. Each search takes linear time.

Only ASCII counts as a letter or a digit here, so a number is found between Chinese characters too.
"""

import re
from collections.abc import Iterator

Found = tuple[int, int, str]  # the start, the end and the kind

_LETTER = r"\w\u00c0-\u052f"  # Latin, Greek and Cyrillic
_HAN = r"\u4e00-\u9fff"
_EMAIL = re.compile(
    rf"""(?: (?<![{_LETTER}.+-]) [{_LETTER}.+-]++ (?:(?<=\w)'[{_LETTER}.+-]++)? | [{_HAN}]{{1,4}}+ ) @
         (?: (?:[{_LETTER}-]{{1,63}}+\.){{1,8}} [A-Za-z\u0400-\u04ff]{{2,24}}
           | [{_HAN}]{{1,20}}+ \. (?:[A-Za-z]{{2,24}}|[{_HAN}]{{2}}) )""",
    re.VERBOSE | re.ASCII,
)
_APART = r"(?<!\d)(?<!\b0\.)"  # not the end of a longer number, or a fraction's digits
_MONTH_AND_DAY = r"(?:0[1-9]|1[0-2])[ -]?(?:[0-2]\d|3[01])"
_IDENTITY = re.compile(
    rf"""{_APART} (?: [1-9]\d{{5}} [ -]? (?:18|19|20)\d\d [ -]? {_MONTH_AND_DAY} [ -]? \d{{3}}[\dXx]
                    | [1-8]\d{{7}} {_MONTH_AND_DAY} \d{{3}}      # the form that was issued until 1999
                    | (?<!-)\d{{3}}-\d\d-\d{{4}}(?!-)            # the United States
                    | \b[A-Z]{{1,2}}\d{{6}}\([\dA]\)             # Hong Kong
         ) (?!\d)""",
    re.VERBOSE | re.ASCII,
)
_NAMED_IDENTITY = re.compile(
    r"""(?: 身份证 | 身份證 | 身分證 | 证件号 | 證件號 | 护照 | 護照 | passport | id[_\ ]?card )
        [^\d\n,;]{0,16}? ([A-Z]{0,2} \d(?:\ ?\d){6,17} X?)""",
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)
_CARD = re.compile(
    rf"""{_APART} [2-6]\d{{3}} (?: \d{{9,15}}
                                 | ([ .-]{{1,3}}) (?:\d{{4}}\1\d{{4}}\1\d{{4}}(?:\1\d{{3}})? | \d{{6}}\1\d{{4,5}})
         ) (?!\d)""",
    re.VERBOSE | re.ASCII,
)
# In any groups, a number counts after a word for a card, or if it has an issuer's start, its length and a check digit.
_GROUPED = re.compile(r"(?<![\w.-])(?<!\d )[2-6](?:[ -]{0,2}\d){12,24}", re.ASCII)
_ISSUED = re.compile(r"(?:4\d|5[1-5]|2[2-7]|35|6[0245])\d{14}|3[47]\d{13}|3[068]\d{12}|62\d{15,17}").fullmatch
_NAMES_A_CARD = re.compile(r"(?:(?<![a-z])card|visa|amex|卡|カード|카드)[^\d\n,;]{0,20}\Z", re.IGNORECASE).search
_CARD_DIGITS = range(13, 20)
_MOST_GROUPS = 6  # more, and still others after them, are a list of numbers
_AFTER_CARD = re.compile(r"[ ,|]{1,3}\d\d[/|]\d\d(?:\d\d)?[ ,|]{1,3}(\d{3,4})(?![\w.])").match  # expiry and code
_SURE_PHONE = re.compile(
    rf"""{_APART} (?: (?:\(?(?:\+|00)?86\)?[ -]?)? 1[3-9]\d [ .-]?\d{{4}} [ .-]?\d{{4}}        # a Chinese mobile
                    | (?:\+?1[ .-]?)? (?:\(\d{{3}}\)\ ?\d{{3}}[ .-] | \d{{3}}([.-])\d{{3}}\1) \d{{4}}    # North America
         ) (?!\d)""",
    re.VERBOSE | re.ASCII,
)
_DIGITS = r"\d(?:[ .()/-]{0,2}\d){6,16}"
_NAMED_PHONE = re.compile(
    rf"""(?: phone | mobile | whatsapp | (?<![a-z])(?:tel|fax|cell|call(?:\ me)?\ (?:at|on))(?![a-z])
           | 电话 | 電話 | 手机 | 手機 | 座机 | 传真 | 联系方式 | 전화 | tel[eé]fon | téléphone | телефон )
         [^\d\n,;]{{0,16}}? ([+(]{{0,2}}{_DIGITS})""",
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)
_MAYBE_PHONE = re.compile(rf"(?<![\w.-])(?:\(?\+|\(?(?=0)|(?=[2-9]\d\d \d{{3}} \d{{4}})){_DIGITS}", re.ASCII)
_DATE = re.compile(r"\d\d([./-])\d\d\1\d{2,4}(?!\d|\1)|\d{4}([./-])\d\d\2\d\d(?!\d)|0\.").match
_GROUP = re.compile(r"\d+")
_REGIONS = ("CN", "US", "TW", "JP", "KR", "GB", "FR", "DE", "IN", "AU")  # tried on a number with no country's code
_FEWEST_DIGITS = 8


def find_personal(text: str) -> Iterator[Found]:
    if "@" in text:
        yield from ((*email.span(), "email") for email in _EMAIL.finditer(text))
    yield from ((*number.span(), "id") for number in _IDENTITY.finditer(text))
    yield from ((*number.span(1), "id") for number in _NAMED_IDENTITY.finditer(text))
    for start, end in (*(card.span() for card in _CARD.finditer(text) if _is_card(card)), *_unevenly_grouped(text)):
        yield start, end, "card"
        if code := _AFTER_CARD(text, end):
            yield *code.span(1), "secret"
    yield from ((*phone.span(), "phone") for phone in _SURE_PHONE.finditer(text))
    yield from ((*phone.span(1), "phone") for phone in _NAMED_PHONE.finditer(text) if not _DATE(phone[1]))
    at = 0
    while candidate := _MAYBE_PHONE.search(text, at):
        length = _phone_length(candidate[0])
        at = candidate.start() + (length or 1)
        if length:
            yield candidate.start(), at, "phone"


def digits_of(text: str) -> str:
    return "".join(_GROUP.findall(text))


def _is_card(card: re.Match[str]) -> bool:
    """One that is written in groups is masked even if it is mistyped. Some UnionPay cards have no check digit."""
    digits = digits_of(card[0])
    if (card[1] and digits[0] != "2") or (digits.startswith("62") and len(digits) >= 16):
        return True
    return _has_check_digit(digits)


def _unevenly_grouped(text: str) -> Iterator[tuple[int, int]]:
    """Another number may follow a card's, so it may end after any group."""
    for run in _GROUPED.finditer(text):
        start = run.start()
        numbers = {start + group.end(): digits_of(run[0][: group.end()]) for group in _GROUP.finditer(run[0])}
        likely = dict.fromkeys([*list(numbers)[:_MOST_GROUPS], run.end()])
        ends = [end for end in likely if _ISSUED(numbers[end]) and _has_check_digit(numbers[end])]
        if not ends and _NAMES_A_CARD(text, max(0, start - 30), start):
            ends = [end for end, digits in numbers.items() if len(digits) in _CARD_DIGITS]
        if ends:
            yield start, ends[-1]


def _has_check_digit(digits: str) -> bool:
    luhn = (sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return sum(luhn) % 10 == 0


def _phone_length(candidate: str) -> int:
    """Of the longest start of it that is a phone number, since another number may follow. 0 if there is none."""
    if not _DATE(candidate):
        for group in reversed(list(_GROUP.finditer(candidate))):
            number = candidate[: group.end()]
            if len(digits_of(number)) >= _FEWEST_DIGITS + ("+" not in number) and _is_phone(number):
                return group.end()
    return 0


def _is_phone(number: str) -> bool:
    from phonenumbers import NumberParseException, is_possible_number, is_valid_number, parse  # slow to load

    try:
        if "+" in number:
            return is_possible_number(parse(number))
        regions = ("CN",) if number.startswith("00") else _REGIONS  # 00 dials abroad, or pads an id
        return any(is_valid_number(parse(number, region)) for region in regions)
    except NumberParseException:
        return False
