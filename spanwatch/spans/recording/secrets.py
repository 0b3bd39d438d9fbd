"""Finds keys, tokens and the values of fields that are named like secrets. Each search takes linear time."""

import re
from collections.abc import Iterator

Range = tuple[int, int]

_PREFIXES = (
    *("sk[-_]", "[pr]k_(?:live|test)_", "whsec_", "gh[pousr]_", "github_pat_", "glpat-", "xox[a-z]-", "xapp-"),
    *("AKIA", "ASIA", "AIza", r"ya29\.", "GOCSPX-", "LTAI", "AKID", "AKLT", "hf_", "gsk_", "xai-", "pplx-", "nvapi-"),
    *("r8_", "tvly-", "lsv2_", "npm_", "pypi-Ag", "do[opr]_v1_", "shp(?:at|ss|ca)_", "dapi(?=[0-9a-f]{32})", r"hvs\."),
)
# The secret is the last group that matched, or else the whole match.
_KEYS = re.compile(
    rf"""
      -----BEGIN[A-Z ]{{1,40}}PRIVATE\ KEY[A-Z ]{{0,10}}----- [^"]*? (?:-----END[A-Z ]{{1,60}}-----|(?=\\?")|\Z)
    | (?<![A-Za-z0-9]) (?:{"|".join(_PREFIXES)}) [\w-]{{12,}}+ (?:\.[\w-]{{6,}}+)*+
    | (?<![\w-]) (?:eyJ|SG\.) [\w-]{{8,}}+ \.[\w-]{{2,}}+ (?:\.[\w-]++)*+       # a JSON web token; SendGrid
    | (?<![0-9a-f]) [0-9a-f]{{32}} \.[A-Za-z0-9]{{16}}\b                       # Zhipu
    | (?<!\d) \d{{8,10}} :AA[\w-]{{33}}                                        # Telegram
    | (?:hooks\.slack\.com/services|/api/webhooks|/bot/v2/hook)/ ([\w/-]{{16,}}+)
    | \b[Bb]earer\ ++ (?![A-Za-z]{{1,15}}+(?![\w~+/=-]|\.\w)) ([\w~+/=-]++(?:\.[\w~+/=-]++)*+)
    | \bBasic\ (?=[A-Za-z]{{0,40}}[\d=]) ([A-Za-z0-9+/]{{8,}}+=*+)
    | :\\?/\\?/ [^\s/:@"]{{0,200}}+ : ([^\s/"]{{1,200}}) @                     # a password in a URL
    | \ (?:-u|--user)\ ["']?[\w.@-]{{1,100}}+ : ([^\s"'\\]++)                  # curl
    """,
    re.VERBOSE | re.ASCII,
)
_LONG_WORD = re.compile(r"(?<![A-Za-z0-9+/_-])[A-Za-z0-9+/_-]{32,}+=*+")
_SYLLABLES = re.compile(r"[a-z]{4,}").findall
_UPPER = re.compile(r"[A-Z]").findall
_RANDOM = 0.4  # the share of a word that is in runs of small letters: 0.1 in a random key, and 0.7 in a path

_HEADERS = "authorization|cookie"  # their values have spaces
_NAMES = rf"""
    (?: (?:pass(?:word|wd|phrase|code)|secret) (?:(?:[_-]|(?-i:[A-Z]))[\w-]{{1,24}}+)?
      | pwd | token | credential | {_HEADERS} | connection[_\ ]?string
      | (?:api|app|access|secret|private|signing|encryption|session|account|license|master|auth|subscription)[_\ -]?key
      | (?<![a-z])(?:auth|pin|otp|cvv|cvc|ssn|sig|jwt) | (?<=_)pass | (?<=[?&])(?:key|signature) | (?-i:_KEY)
      | 密码 | 密碼 | 密钥 | 密鑰 | 秘钥 | 私钥 | 金鑰 | 口令 | 令牌 | 验证码 | 驗證碼 | パスワード | 비밀번호
      | passwort | contraseña | senha | mot\ de\ passe | пароль
    ) (?P<plural>s)? (?:[_-]?(?:value|hash|id|code|confirm(?:ation)?|\d))?
"""
_QUOTE = r"""\\*+["']"""
_FIELD = re.compile(
    rf"""{_NAMES} (?:
          {_QUOTE} \s*+,\s*+ {_QUOTE} value {_QUOTE} \s*+:\s*+     # a pair of a name and a value
        | (?:{_QUOTE}\]?|\*\*|`)? [\ \t]*+ (?P<sign>=>|:=|[:=]) (?![:=]) (?:\*\*)? (?:\s*+(?=[\[{{"'\\])|[\ \t]*+)
        | >(?=[^<]{{1,200}}+</)
        | (?P<prose>\ is:?\ | \ (?:(?:is|was|has\ been)\ )?(?:(?:set|reset|changed)\ )?to[ ]
            | \ ?(?:已?(?:[修更]?改|[设設重][置定]?)[成为為]了?|[是为為]):?\ ? | \ | (?<=[^\x00-\x7f]))
    )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_IS_HEADER = re.compile(_HEADERS, re.IGNORECASE).match
_OPENS_LINE = re.compile(r"(?:^|\n)[ \t]*+(?:- |export )?[\w.-]*+\Z", re.ASCII).search
_LONGEST_NAME = 80
_NEXT_QUOTE = re.compile(rf"(?<!\\){_QUOTE}")
_NEXT_MARK = re.compile(rf"(?<!\\){_QUOTE}|[\[\]{{}}]")
_HAN = "\u3000-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"""(?:(?!&[\w.-]{{1,40}}=|</|\\+["'])[^\s"'{_HAN}])++|[\u3040-\u9fff\w]++""")
_LINE = re.compile(r"""(?:(?!\\+")[^\n"])++""")
_TRAILING = ",;.)]}'` \t\r"
_NO_SECRET = re.compile(r"true|false|null|none|\[?|\{?|\*+", re.IGNORECASE).fullmatch
_UNLIKE_A_WORD = re.compile(r"(?=.{4})(?:.*[\d!@#$%^&+]|.+[a-z][A-Z])").match


def find_secrets(text: str) -> Iterator[Range]:
    for key in _KEYS.finditer(text):
        yield key.span(key.lastindex or 0)
    for word in _LONG_WORD.finditer(text):
        if _is_random(word[0]):
            yield word.span()
    yield from _fields(text)


def _is_random(word: str) -> bool:
    is_mixed = word != word.upper() and len(_UPPER(word)) > len(word) / 8
    return is_mixed and sum(map(len, _SYLLABLES(word))) < _RANDOM * len(word)


def _fields(text: str) -> Iterator[Range]:
    at = 0
    while field := _FIELD.search(text, at):
        start, end = _value(text, field)
        value = text[start:end]
        counts = field["plural"] and value[:1].isdigit() and value.replace(",", "").isdigit()  # as in max_tokens
        if _NO_SECRET(value) or counts or (field["prose"] is not None and not _is_stated(text, field, value)):
            at = field.end()
        else:
            at = end
            yield start, end


def _is_stated(text: str, field: re.Match[str], value: str) -> bool:
    """ "The password is hunter2" and "--password hunter" give one, and "the password is wrong" does not."""
    is_option = text[max(0, field.start() - 2) : field.start()] == "--"
    return is_option or (value.isascii() and not field["plural"] and _UNLIKE_A_WORD(value) is not None)


def _value(text: str, field: re.Match[str]) -> Range:
    start = field.end()
    if field["prose"] is not None:  # it may be turned down and searched again, so its length is bounded
        start += text[start : start + 1] in ("'", '"')
        word = _WORD.match(text, start, start + _LONGEST_NAME)
    elif quote := _NEXT_QUOTE.match(text, start):
        return quote.end(), _closing(text, quote)[0]
    elif text[start : start + 1] in ("[", "{"):
        return start, _end_of_brackets(text, start)
    else:
        before = text[max(0, field.start() - _LONGEST_NAME) : field.start()]
        is_yaml = field[0].isascii() and field["sign"] == ":" and _OPENS_LINE(before)
        word = (_LINE if is_yaml or _IS_HEADER(field[0]) else _WORD).match(text, start)
        if word and before.endswith("'") and "'" in word[0]:  # as in curl -H 'Cookie: a=1'
            return start, text.index("'", start)
    return start, start + len(word[0].rstrip(_TRAILING) if word else "")


def _closing(text: str, opening: re.Match[str]) -> Range:
    """Where the quote that ends a string is. In JSON within JSON, quotes have backslashes according to their depth."""
    size = len(opening[0])
    for quote in _NEXT_QUOTE.finditer(text, opening.end()):
        if quote[0][-1] == opening[0][-1] and len(quote[0]) % (2 * size) == size:
            return quote.end() - size, quote.end()
    return len(text), len(text)


def _end_of_brackets(text: str, at: int) -> int:
    depth = 0
    while mark := _NEXT_MARK.search(text, at):
        at = mark.end() if mark[0] in "[]{}" else _closing(text, mark)[1]
        depth += (mark[0] in "[{") - (mark[0] in "]}")
        if not depth:
            return at
    return len(text)
