"""Finds keys and tokens by their shape. Each search takes linear time.

Hexadecimal digits and UUIDs may as well be a commit or an order, so they count only near a word such as "key".
"""

import re
from collections.abc import Iterator

Range = tuple[int, int]

_PREFIXES = r"""sk[-_] | [pr]k_(?:live|test)_ | whsec_ | gh[pousr]_ | github_pat_ | gl[a-z]{2,5}-(?=[a-z]*[A-Z0-9])
    | xox[a-z][-.] | xapp- | A(?:[KSB]I|CC)A | AIza | ya29\. | GOCSPX- | LTAI | AKID | AKLT | hf_ | gsk_ | xai-
    | pplx- | nvapi- | r8_ | tvly- | lsv2_ | npm_ | pypi-Ag | do[opr]_v1_ | shp(?:at|ss|ca|pa)_ | hv[sb]\.
    | (?:dapi|SK|SEC)(?=[0-9a-f]{32}) | AGE-SECRET-KEY- | sq0[a-z]{3}- | bce-v3/ | A3-(?=[A-Z0-9]{6}-) | ABSK"""
# The secret is the last group that matched, or else the whole match.
_KEYS = re.compile(
    rf"""
      -----BEGIN[A-Z ]{{1,40}}PRIVATE\ KEY[A-Z ]{{0,10}}----- [^"]*? (?:-----END[A-Z ]{{1,60}}-----|(?=\\?")|\Z)
    | (?<![A-Za-z0-9]) (?:{_PREFIXES}) [\w-]{{12,}}+ (?:[./][\w-]{{6,}}+)*+
    | (?<![\w-]) (?:eyJ|SG\.) [\w-]{{8,}}+ \.[\w-]{{2,}}+ (?:\.[\w-]++)*+       # a JSON web token; SendGrid
    | (?<![0-9a-f]) [0-9a-f]{{32}} (?:\.[A-Za-z0-9]{{16}}|-us\d\d?)\b           # Zhipu; Mailchimp
    | (?<!\d) \d{{5,16}} (?::A[\w-]{{34}}|\|[\w-]{{27}}) (?![\w-])             # Telegram; Facebook
    | (?<![\w~.-]) [\w~.-]{{3}} \dQ~ [\w~.-]{{31,34}}                          # Microsoft Entra
    | (?:hooks\.slack\.com/[a-z]{{1,12}}|/api/webhooks|/bot/v2/hook|\.office\.com/webhookb2)/ ([\w/@-]{{16,}}+)
    | \b[Bb]earer\ ++ (?![A-Za-z]{{1,15}}+(?![\w~+/=-]|\.\w)) ([\w~+/=-]++(?:\.[\w~+/=-]++)*+)
    | \bBasic\ (?=[A-Za-z]{{0,40}}[\d=]) ([A-Za-z0-9+/]{{8,}}+=*+)
    | :\\?/\\?/ [^\s/:@"]{{0,200}}+ : ([^\s/"]{{1,200}}) @                     # a password in a URL
    | :\\?/\\?/ ([0-9a-f]{{32,200}}+) @                                        # a key in place of a user
    | (?<=\w): ([^\s/:"]{{1,100}}) @tcp\(                                      # a password in Go's form of a URL
    """,
    re.VERBOSE | re.ASCII,
)
_LONG_WORD = re.compile(r"(?<![\w+/~-])[\w+/~-]{12,}+(?:\.[\w+/~-]{12,}+)*+", re.ASCII)
_KEY_START = re.compile(r"(?:[\w-]++\.)*+\Z", re.ASCII).search
_KEY_END = re.compile(r"(?:[.=|]*+[\w+/~-]++)*+=*+", re.ASCII).match
_LABELS = r"""key|token|secret|pass(?:word|wd)|credential|creds|signature|licen[sc]e|(?:app|client)[_\ -]?id
    | (?<![a-z])(?:api(?![/.])|auth(?!or\b)|access|ak|sk|pat|dsn|salt|hmac|login)
    | [密秘私金][钥鑰匙] | 令牌 | 口令 | 密[码碼] | [凭憑][证證据據] | [授鉴鑑][权權] | 激活[码碼] | [签簽]名
    | キー | トークン | 키 | 토큰 | schlüssel | clave | chave | clé | ключ | токен"""
_LABEL = rf"(?:{_LABELS}) s? (?-i:(?![a-z]))"
_NOT_SECRET = "primary|foreign|cache|idempotency|partition|sort|public|object|row|issue|page|next|continuation"
_FLAGS = re.VERBOSE | re.IGNORECASE | re.ASCII
# The label, some more words of the same clause or field, and then only punctuation. "Is" may come after a longer way.
_LABELLED = re.compile(
    rf"""(?P<harmless>(?:{_NOT_SECRET})[_\ -]?)? {_LABEL}
         (?: [^,;.&。\n]{{0,40}}? | [^;."。\n]{{0,70}}?(?:\bis|[是为為]) | [^"\n]{{0,60}}?\bit(?:'s|\ is) )
         \W{{0,16}} (?:value\W{{1,8}})? \Z""",
    _FLAGS,
).search
_HAS_LABEL = re.compile(rf"[a-z_-]{{0,24}}? {_LABEL} [_-]", _FLAGS).match
_LABEL_FOLLOWS = re.compile(
    rf"""["'`]?\ ? (?:(?:is|as)\ (?:my|the|our|your)\ | [这這就]?是 | 作[为為]) [^,;.。\n]{{0,20}}? {_LABEL}""", _FLAGS
).match
_NAMED_AS_ID = re.compile(
    r"""(?: (?<![a-z])(?<!app.)(?<!client.)(?<!key.)(?<!access.)(?:uu)?ids?
          | (?-i:(?<![Aa]pp)(?<![Cc]lient)(?<!Key)(?<!ccess)I[dD]s?)
          | commit | sha\d* | md5 | hash | digest | checksum | order | trace | request | [单單编編][号號] )
        (?:\ is|[是为為])? \W{0,8} \Z""",
    _FLAGS,
).search
_IS_ID = re.compile(r"(?:call|toolu|msg|req|resp|chatcmpl|run|thread|trace|order|user|file|sha\d+|fc|rs)[_-]").match
_LOOK_BACK = 100  # characters

_PIECES = re.compile(r"[A-Za-z0-9]+").findall
_SYLLABLES = re.compile(r"[a-z]{4,}").findall
_DIGIT_THEN_LETTER = re.compile(r"\d[A-Za-z]").findall
_IS_HEX = re.compile(r"(?:0x)?[0-9a-fA-F]+").fullmatch
_UNBROKEN = re.compile(
    r"[0-9a-fA-F]{16} | [0-9a-fA-F]{8}(?:-\w{4}){3}- | \A(?=\w{16})(?:[a-z0-9]+|[A-Z0-9]+|[A-Za-z0-9]*\d[A-Za-z]+)\Z",
    re.VERBOSE,
).search
_PREFIXED_HEX = re.compile(r"[A-Za-z]\w{0,11}(?:[_-]\w{1,24})?[_-][0-9a-fA-F]{32,}+(?:[_-]\w{1,16})?").fullmatch
_WORDY = 0.4  # the share of a word that is in runs of small letters: 0.1 in a random key, and 0.7 in a path
_CAPITALS = 1 / 8  # a name in code has fewer
_SHORTEST_ALONE = 32  # characters of a key that has neither a label nor a known prefix


def find_keys(text: str) -> Iterator[Range]:
    for key in _KEYS.finditer(text):
        yield key.span(key.lastindex or 0)
    at = 0
    while word := _LONG_WORD.search(text, at):
        start, at = word.span()
        before = text[max(0, start - _LOOK_BACK) : start]
        if _may_be_random(word[0]):
            head = _joined(_KEY_START(before))
            before = before.removesuffix(head)
            if _needs_no_label(word[0], before) or _is_labelled(word, before):
                at += len(_joined(_KEY_END(text, at)))
                yield start - len(head), at


def _joined(match: re.Match[str] | None) -> str:
    """More of a key, beyond a dot or a sign."""
    return match[0] if match else ""


def _may_be_random(word: str) -> bool:
    """A name has its digits at the ends of its words, and a date has only a T between them."""
    digits_within = len(_DIGIT_THEN_LETTER(word))
    is_long = len(word) >= _SHORTEST_ALONE
    return digits_within > 1 or bool(_UNBROKEN(word) or ((digits_within or is_long) and _is_jumbled(word)))


def _is_jumbled(word: str) -> bool:
    is_mixed = word != word.upper() and sum(map(str.isupper, word)) > _CAPITALS * len(word)
    return is_mixed and sum(map(len, _SYLLABLES(word))) < _WORDY * len(word)


def _needs_no_label(word: str, before: str) -> bool:
    if len(word) < _SHORTEST_ALONE or _IS_ID(word):
        return False
    longest = max(_PIECES(word), key=len, default="")
    is_dense = len(longest) >= _SHORTEST_ALONE and len(_DIGIT_THEN_LETTER(longest)) > 2 and not _IS_HEX(longest)
    return _is_jumbled(word) or bool((is_dense or _PREFIXED_HEX(word)) and not _NAMED_AS_ID(before))


def _is_labelled(word: re.Match[str], before: str) -> bool:
    if _HAS_LABEL(word[0]) or _LABEL_FOLLOWS(word.string, word.end()):
        return True
    label = _LABELLED(before)
    return label is not None and not label["harmless"] and not _NAMED_AS_ID(before)
