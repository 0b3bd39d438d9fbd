"""Finds secrets by their labels. Each search takes linear time.

A field with a sure name, such as "password", gives away any value. In a sentence the value must not be a plain word.
"""

import re
from collections.abc import Iterator
from string import ascii_lowercase, ascii_uppercase

from spanwatch.recording.keys import Range, find_keys

_HEADERS = "authorization|cookie"  # their values have spaces
_PASSWORDS = r"""pass(?:word|wd|phrase|code) | (?<![a-z])pwd\b | 密码 | 密碼 | 口令 | パスワード | 비밀번호
    | passwort | kennwort | contraseña | senha | mot\ de\ passe | пароль"""
_CODES = r"""(?<![a-z])(?:cv[vcn]2?|csc|pin|t?otp|[2m]fa)(?![a-z])
    | (?:security|verification|one.time|auth(?:entication|enticator)?|access|login|sms|backup|digit)[_\ -]?code
    | (?:digits|number|code)\ on\ the\ back | your\ code | [后後末面][三3]位
    | (?:[验驗][证證]|校[验驗]|安全|[动動][态態])[码碼]
    | 暗証番号 | 認証コード | セキュリティコード | 인증\ ?번호"""
_NAMES = rf"""
    (?: (?:(?P<password>{_PASSWORDS})|secret) (?:(?:[_-]|(?-i:[A-Z]))[\w-]{{1,24}}+)?
      | {_CODES} | pwd | token | credential | {_HEADERS} | connection[_\ ]?string | (?:seed|recovery)[_\ ]phrase
      | (?:api|app|access|secret|private|signing|encryption|session|account|license|master|auth|subscription)[_\ -]?key
      | (?<![a-z])(?:auth|ssn|sig|jwt|pw|psk) | (?:(?<=_)|require|store|key)pass | (?<=[?&])(?:key|signature)
      | (?-i:_KEY) | [密秘私金][钥鑰] | 令牌 | 授[权權][码碼] | 助[记記][词詞]
    ) (?P<plural>s)? (?:[_-]?(?:value|hash|id|code|confirm(?:ation)?|\d))?
"""
# Searching a text in small letters is several times quicker than ignoring case, so this finds where the others start.
_NEXT_NAME = re.compile(rf"{_NAMES} | _key", re.VERBOSE | re.ASCII).search
_SMALL = str.maketrans(ascii_uppercase, ascii_lowercase)
_HAN = "\u3000-\u9fff\uac00-\ud7af"
_QUOTE = r"""\\*+["']"""
_FIELD = re.compile(
    rf"""{_NAMES} (?:
          {_QUOTE} \s*+,\s*+ {_QUOTE} value {_QUOTE} \s*+:\s*+     # a pair of a name and a value
        | (?:{_QUOTE}\]?|\*\*|`)? [\ \t]*+ (?P<sign>=>|[:?.]{{0,3}}=|:) (?![:=]) (?:\*\*)?
          (?:\s*+(?=[\[{{"'\\])|[\ \t]*+)
        | >\s*+(?=[^<]{{1,200}}+</)
        | (?P<prose> (?:\ (?:for|of|on|to|I)\ [\w@.\ -]{{1,40}}?)?
            (?P<verb>\ (?:is|was|ist|lautet|es|est)\b:?|'s|:)\s{{1,4}}
            | \ (?:(?:is|was|has\ been)\ )?(?:(?:set|reset|changed)\ )?to[ ]
            | \ ?[{_HAN}]{{0,8}}?(?:[是为為成は]了?:?|:)\s{{0,4}} | \ [-|]\  | \ | (?<=[^\x00-\x7f]),?)
    )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_CODE = re.compile(
    rf"""(?:{_CODES}) (?:[^\d\n.;"'&{{}}=。]{{0,24}}?[^\w\n.;&\#$-])?
         (\d{{3}}[ -]\d{{3}}|\d{{3,8}}) (?![\w/-]|[.,:]\d)""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ARGUMENTS = r"\b [^\n|;&]{0,200}? \ "
_COMMAND = re.compile(
    rf"""(?: mysql\w{{0,8}} {_ARGUMENTS} -p | mariadb {_ARGUMENTS} -p | 7za? {_ARGUMENTS} -p | rar {_ARGUMENTS} -p
           | (?:sshpass|mongo\w{{0,8}}|login) {_ARGUMENTS} -p\ ?(?!\d{{2,5}}\b)
           | (?:sqlcmd|bcp|zip|mosquitto_[ps]ub|ipmitool) {_ARGUMENTS} -P\ ?
           | -cli {_ARGUMENTS} -a\  | ldap\w{{3,8}} {_ARGUMENTS} -w\ ?
           | \ (?:-u|-U|--user)[\ =]["']?[\w.@-]{{0,100}}+[:%] | sqlplus\ \w{{1,100}}+/ | \ pass:
           | (?:in\ with|credentials(?::|\ are)|号密码[是:]?)\ ?[\w.@-]{{1,100}}+\ /\ (?=\S{{0,40}}[\d!@])
           | \ -u\ (?=["']?[^\s:]{{1,200}}+:["'\s])                  # a key in place of a user's name
           | \ (?i:identified\ (?:with\ \w{{1,40}}\ )?by)\ (?=\\*+["'])
           | echo\ (?=\S{{1,100}}+\ ?\|\ ?(?:sudo\ -S|chpasswd))
         ) (?: \\*+"([^"\\\n]{{1,200}}+) | '([^'\n]{{1,200}}+) | (?![$-])([^\s"'\\]++) )""",
    re.VERBOSE | re.ASCII,
)
_IS_HEADER = re.compile(_HEADERS, re.IGNORECASE).match
_QUOTED = re.compile(r"""\\*+(["'`])(?=\w)([^\n"'`\\]{1,80}+)\\*+\1""").match
_OPENS_LINE = re.compile(r"(?:^|\n)[ \t]*+(?:- |export )?[\w.-]*+\Z", re.ASCII).search
_LONGEST_NAME = 80
_NEXT_QUOTE = re.compile(rf"(?<!\\){_QUOTE}")
_NEXT_MARK = re.compile(rf"(?<!\\){_QUOTE}|[\[\]{{}}()]")
_WORD = re.compile(rf"""(?:(?!&[\w.-]{{1,40}}=|</|\\+["'])[^\s"'{_HAN}])++|[\u3040-\u9fff\w]++""")
_LINE = re.compile(r"""(?:(?!\\+")[^\n"])++""")
_TRAILING = ",;.)]}'` \t\r"
_NO_SECRET = re.compile(r"true|false|null|none|\[?|\{?|\*+", re.IGNORECASE).fullmatch
_UNLIKE_A_WORD = re.compile(r"(?=.{4})(?:.*[\d!@#$%^&+]|.+[a-z][A-Z])").match
# What is said of a password, as in "the password is wrong".
_DESCRIBES = re.compile(
    r".{,5}|.*(?:ed|ing|ly|ble|correct|valid|secure|known|ent|al|ory|sitive)", re.IGNORECASE
).fullmatch
_ENDS_CLAUSE = re.compile(r'[.,;!\n"]|\Z| and ').match
_ASKS_FOR_ONE = re.compile(
    rf"(?:{_NAMES}|\bkey\b) [^.!?。]{{0,60}}+ \W{{0,4}}+\Z", re.VERBOSE | re.IGNORECASE | re.ASCII
).search
_BARE_REPLY = re.compile(
    rf"\s*+(?:[A-Za-z',:]{{1,8}}+ |[{_HAN},:]){{0,6}}([!-~]{{3,200}}?)[.\s{_HAN}]{{0,4}}", re.ASCII
).fullmatch
_QUESTION = 200  # characters at the end of a message that may ask for a secret


def find_secrets(text: str) -> Iterator[Range]:
    yield from find_keys(text)
    yield from _fields(text)
    yield from (found.span(found.lastindex or 0) for found in _COMMAND.finditer(text))


def find_reply(question: str, reply: str) -> Range | None:
    """The secret in a reply that is little else, as "737" is after "What is the card's CVV?"."""
    bare = _BARE_REPLY(reply)
    if bare and (bare[1].isdigit() or _UNLIKE_A_WORD(bare[1])) and _ASKS_FOR_ONE(question[-_QUESTION:]):
        return bare.span(1)
    return None


def _fields(text: str) -> Iterator[Range]:
    at, small = 0, text.translate(_SMALL)
    while name := _NEXT_NAME(small, at):
        at = name.start() + 1
        if code := _CODE.match(text, name.start()):
            yield code.span(1)
        if not (field := _FIELD.match(text, name.start())):
            continue
        start, end = _value(text, field)
        value = text[start:end]
        counts = field["plural"] and value[:1].isdigit() and value.replace(",", "").isdigit()  # as in max_tokens
        if _NO_SECRET(value) or counts or (field["prose"] is not None and not _is_stated(text, field, start, end)):
            at = field.end()
        else:
            at = end
            yield start, end


def _is_stated(text: str, field: re.Match[str], start: int, end: int) -> bool:
    """ "The password is hunter2" and "--password hunter" give one, and "the password is wrong" does not."""
    value = text[start:end]
    if text[max(0, field.start() - 2) : field.start()] == "--":
        return True
    if field["plural"] or not value.isascii():
        return False
    if field["password"] and value:
        stands_out = start > field.end() or not field["password"].isascii()  # in quotes, or amid another script
        if stands_out or (field["verb"] and not _DESCRIBES(value) and _ENDS_CLAUSE(text, end)):
            return True
    return _UNLIKE_A_WORD(value) is not None


def _value(text: str, field: re.Match[str]) -> Range:
    start = field.end()
    if field["prose"] is not None:  # it may be turned down and searched again, so its length is bounded
        if quoted := _QUOTED(text, start):
            return quoted.span(2)
        word = _WORD.match(text, start, start + _LONGEST_NAME)
    elif quote := _NEXT_QUOTE.match(text, start):
        return quote.end(), _closing(text, quote)[0]
    elif text[start : start + 1] in ("[", "{", "("):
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
        at = mark.end() if mark[0] in "[]{}()" else _closing(text, mark)[1]
        depth += (mark[0] in "[{(") - (mark[0] in "]})")
        if not depth:
            return at
    return len(text)
