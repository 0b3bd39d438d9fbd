import json
import re
import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanwatch.recording.masking import PLACEHOLDER, WITHHELD, Masking, RunMask
from spanwatch.recording.parts import LONGEST_TEXT, Excerpt, Note, RecordingPart, encode_part
from spanwatch.testing import Trace
from tests.recording.making import lines, record

# The keys are put together here, so that no scanner takes this file for a leak.
BODY = "Zq7" + "x9Kd2LmP4vRt8" * 3
VALUES = {
    "secret": [
        *(prefix + BODY for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "ghp_", "github_pat_", "xoxb-", "AIza")),
        *("sk-" + "abcdef0123456789" * 2, "AKIA" + "IOSFODNN7EXAMPLE", "LTAI" + "5tQwErTyUiOp", "hf_" + "a" * 34),
        "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxIn0." + "c2lnbmF0dXJl",
        "wJalrXUtnFEMI/K7MDENG" + "/bPxRfiCYEXAMPLEKEY",
        "0123456789abcdef" * 2 + ".AbCdEfGh12345678",
    ],
    "email": ["ann@example.com", "Ann.O'Neil+shop@mail.example.co.uk", "13800138000@qq.com", "josé@correo.es"],
    "phone": [
        *("13800138000", "138 0013 8000", "138-0013-8000", "+86 138 0013 8000", "+8613800138000", "008613800138000"),
        *("010-62345678", "0755-86013388", "(021) 6234 5678", "(415) 555-0132", "555-123-4567", "415 555 0132"),
        *("+1 (415) 555-0132", "+44 20 7946 0958", "020 7946 0958", "+49 30 901820", "06 12 34 56 78", "090-1234-5678"),
    ],
    "card": [
        *("4111111111111111", "4111 1111 1111 1111", "5500-0000-0000-0004", "3782 822463 10005", "378282246310005"),
        *("6222021234567890123", "6222 0212 3456 7890 123", "4111 1111 1111 1112"),
    ],
    "id": ["11010519491231002X", "440524188001010014", "110105 19491231 002x", "110105491231002", "078-05-1120"],
}
CASES = [(kind, value) for kind, values in VALUES.items() for value in values]


def mask(*texts: str, masking: Masking | None = None, salt: str = "salt") -> list[str]:
    part = RecordingPart("a" * 32, "", "shop", [Excerpt("model", "b" * 16, 0, 0, [Note("user", one) for one in texts])])
    masked = RunMask(masking or Masking(), salt).apply(part)
    assert encode_part(masked)
    return [note.text for note in masked.excerpts[0].notes]


def outline(text: str) -> str:
    return re.sub(r"\[(\w+) [0-9a-f]{6}\]", r"<\1>", mask(text)[0])


def full_width(text: str) -> str:
    return "".join("\u3000" if one == " " else chr(ord(one) + 0xFEE0) if one < "\x7f" else one for one in text)


@pytest.mark.parametrize(("kind", "value"), CASES)
def test_a_value_is_masked_whole_however_it_is_written(kind: str, value: str) -> None:
    escaped = "".join(f"\\u{ord(one):04x}" for one in value)
    nested = json.dumps({"body": json.dumps({"note": f"好\n{value}\t的"})})

    assert outline(f"Use {value}, please.") == f"Use <{kind}>, please."
    assert outline(f"请记下{value}谢谢") == outline(f"请记下{full_width(value)}谢谢") == f"请记下<{kind}>谢谢"
    assert outline(f'{{"note": "{escaped}"}}') == f'{{"note": "<{kind}>"}}'
    assert json.loads(json.loads(outline(nested))["body"]) == {"note": f"好\n<{kind}>\t的"}
    assert outline(nested[:-3]).endswith(f'n<{kind}>\\\\t的\\"')  # JSON that breaks off
    assert outline(f"/s?q={quote(f'号{value}号', safe='')}") == f"/s?q=%E5%8F%B7<{kind}>%E5%8F%B7"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"password": "a b\\"c", "user": "ann"}', '{"password": "<secret>", "user": "ann"}'),
        ('{"apiKey": "x", "pin": 1234, "n": 5}', '{"apiKey": "<secret>", "pin": "<secret>", "n": 5}'),
        ('{"credentials": {"u": "a}", "p": ["b"]}, "n": 5}', '{"credentials": "<secret>", "n": 5}'),
        ('{"api_keys": ["one", "two"], "n": 5}', '{"api_keys": "<secret>", "n": 5}'),
        (
            '{"password_plain": "abc", "secretAccessKey": "d"}',
            '{"password_plain": "<secret>", "secretAccessKey": "<secret>"}',
        ),
        ('{"phone": 4155550132, "mobile": "91234567"}', '{"phone": "<phone>", "mobile": "<phone>"}'),
        ('[{"name": "DB_PASSWORD", "value": "abc"}]', '[{"name": "DB_PASSWORD", "value": "<secret>"}]'),
        (r'{"b": "{\"token\": \"a\\\"b\", \"n\": 5}"}', r'{"b": "{\"token\": \"<secret>\", \"n\": 5}"}'),
        ("{'client_secret': 'a b', 'n': 5}", "{'client_secret': '<secret>', 'n': 5}"),
        ('{"password": "cut off', '{"password": "<secret>'),
        ("export DB_PASS=a&b;c STRIPE_KEY=xyz N=5", "export DB_PASS=<secret> STRIPE_KEY=<secret> N=5"),
        ("db:\n  password: correct horse\n  port: 5", "db:\n  password: <secret>\n  port: 5"),
        ("https://a.example/x?access_token=abc&page=2", "https://a.example/x?access_token=<secret>&page=2"),
        ("postgres://app:p@ss@db:5432/shop", "postgres://app:<secret>@db:5432/shop"),
        ("curl -H 'Authorization: Digest a b' -u ann:pw x", "curl -H 'Authorization: <secret>' -u ann:<secret> x"),
        ("Cookie: a=1; b=2\nHost: x", "Cookie: <secret>\nHost: x"),
        ("with Bearer abc.123-x now", "with Bearer <secret> now"),
        ("mysql --password hunter x", "mysql --password <secret> x"),
        ("<password>abc</password>", "<password><secret></password>"),
        ("My password is hunter2.", "My password is <secret>."),
        ("我的密码是Abc123\uff0c验证码885522请登录", "我的密码是<secret>\uff0c验证码<secret>请登录"),
        ('{"密码": "芝麻开门"}', '{"密码": "<secret>"}'),
        ("密码\uff1a芝麻开门\u3002好", "密码\uff1a<secret>\u3002好"),
        ("a\n-----BEGIN RSA PRIVATE" + " KEY-----\nMIIE\nabc\n-----END RSA PRIVATE KEY-----\nb", "a\n<secret>\nb"),
        ("电话62345678\uff0c邮箱ann%40example.com", "电话<phone>\uff0c邮箱<email>"),
        ("13800138000,13900139000 13700137000", "<phone>,<phone> <phone>"),
        ("/s?d=%7B%22password%22%3A%22abc%22%7D&n=5", "/s?d=%7B%22password%22%3A%22<secret>%22%7D&n=5"),
        ("/s?h=Bearer%20abc123&q=call%2013800138000", "/s?h=Bearer%20<secret>&q=call%20<phone>"),
        ("WHERE a LIKE '%13800138000%'", "WHERE a LIKE '%<phone>%'"),
        ("把密码改成abc12345吧", "把密码改成<secret>吧"),
        ("密码已重置为Abc12345", "密码已重置为<secret>"),
        ("Change my password to hunter2.", "Change my password to <secret>."),
        ("Your password has been reset to hunter2.", "Your password has been reset to <secret>."),
        ("身份证 1101 0519 4912 3100 2X 谢谢", "身份证 <id> 谢谢"),
        ("身分證字號A123456789\uff0c护照E12345678", "身分證字號<id>\uff0c护照<id>"),
        ('{"passport_no": "EA1234567", "n": 5}', '{"passport_no": "<id>", "n": 5}'),
        ("4111 1111 1111 1111 12/28", "<card> 12/28"),
    ],
)
def test_fields_and_words_that_name_a_secret_give_it_away(text: str, expected: str) -> None:
    assert outline(text) == expected


HEX, UUID, BASE36 = (
    "9f3c" + "b1a07e5d" * 3 + "42c8",
    "7d1e4c52-" + "9a3b-4f60-8c27-d05e6b1fa938",
    "3ax6" + "k8w2qz7" * 4,
)


@pytest.mark.parametrize("key", [HEX, HEX.upper(), HEX[:20], UUID, BASE36, BODY[:18], "qwhzkxjvbnrtplmd"])
@pytest.mark.parametrize(
    "wording",
    [
        *("my weather key is {}.", "use this key: {}", '{{"key": "{}"}}', '{{"appid": "{}", "q": "Oslo"}}'),
        *("/data?q=Oslo&appid={}&n=5", "Here is the token for the staging cluster:\n\n{}", "{} is my API key"),
        *('setProperty("MAPS_TOKEN", "{}")', 'var mapsKey string = "{}"', "<ApiSecret>\n  {}\n</ApiSecret>"),
        *("curl -H 'X-Shop-Key: {}' a.example", "tool --key {} run", '{{"name": "key", "value": "{}"}}', "ak={}"),
        "Here is the key that you sent. It is {}",
        "My key for the weather service, if you need it, is {}",
        *("高德的key是{}谢谢", "这是我的密钥\uff0c{}", "访问凭证如下\uff1a{}", "{}是我的令牌", "APIキーは{}です"),
    ],
)
def test_a_word_that_might_be_an_id_is_masked_near_a_label(wording: str, key: str) -> None:
    assert outline(wording.format(key)) == wording.format("<secret>")


@pytest.mark.parametrize(
    ("wording", "secret"),
    [
        *(("Try {} now", key) for key in (f"key-{BASE36}", f"key-{HEX}", f"acme_live_{HEX}", BASE36, f"{HEX}-us14")),
        *((wording, "737") for wording in ("CVV {}", "the cvc is {}.", "security code on the back: {}", "安全码{}")),
        *((wording, "885 522") for wording in ("Your verification code is {}.", "收到的验证码是{}")),
        *(("my PIN number is {}", "4821"), ("卡背面三位是{}", "737"), ("My password is {}.", "sunshine")),
        *((wording, "Tr0ub4dor") for wording in ("the password for the staging db is {}", "密码我改成了{}")),
        *(("用户名ann 密码{}", "admin"), ("get(url, auth={})", "('ann', 'swordfish')")),
        *(("log in with admin / {}", "Hunter22!"), ("Your code is {}.", "482913"), ("后三位 {}", "321")),
        ('the passphrase is "{}", I think', "correct horse"),
        *(
            (command, "swordfish")
            for command in (
                *("mysql -u root -p{} shop", "mysqldump -h db -p'{}' shop", "sshpass -p {} ssh db", "unzip -P {} a"),
                *("redis-cli -h db -a {} ping", "docker login -u ann -p {} a.example", "echo {} | sudo -S ls"),
                *("CREATE USER ann IDENTIFIED BY '{}';", "openssl rsa -passin pass:{}", "app:{}@tcp(db)/shop"),
            )
        ),
    ],
)
def test_keys_codes_and_passwords_in_sentences_and_commands(wording: str, secret: str) -> None:
    assert outline(wording.format(secret)) == wording.format("<secret>")


def test_a_card_is_masked_in_any_groups() -> None:
    for card in ("4111 111 1111 11111", "41111111 11111111", "37828-2246 310005"):
        assert outline(f"Use {card} 12/28 737, 2 kettles") == "Use <card> 12/28 <secret>, 2 kettles"
    assert outline("Use 41 11 11 11 11 11 11 11.") == "Use <card>."
    assert outline("卡号 412 34567 890123 45") == "卡号 <card>"


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("What is the card's CVV?", "737", "<secret>"),
        ("Please paste your API key.", f"Sure, it's {HEX}", "Sure, it's <secret>"),
        ("请输入短信验证码\u3002", "是885522", "是<secret>"),
        ("Your password is reset. Which order is it?", "A-1001", "A-1001"),
        ("Shall I reset your password?", "Yes please", "Yes please"),
    ],
)
def test_the_reply_to_a_question_for_a_secret_is_one(question: str, reply: str, expected: str) -> None:
    run = RunMask(Masking(), "salt")
    for note in Note("model", question), Note("user", reply):
        part = run.apply(RecordingPart("a" * 32, "", "shop", [Excerpt("model", "b" * 16, 0, 0, [note])]))
    assert re.sub(r"\[secret \w+\]", "<secret>", part.excerpts[0].notes[0].text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f'{{"key": "PROJ-1234", "id": "{UUID}", "token_count": 3, "trace_id": "{HEX}", "cache_key": "{HEX}"}}',
        f"The key change is in commit {HEX}. Order {UUID} has shipped. See /api/orders/{UUID} or req_{HEX}.",
        '{"Key": "reports/2027-01-02T101500/summary.pdf", "key": "customer_shipping_address_2"}',
        "mysql -u root -p shop; mkdir -p a/b; docker run -p 8080:80 -u 1000 app; ssh -p 2222 db",
        "The password is incorrect. Your PIN was blocked on 2027-01-02.",
        "The PIN costs $120. 验证码已发送\uff0c5分钟有效",
        "Sizes: 41 42 43 44 45 46 47 48 49 50. Tracking 9400 1118 9922 3197 4284 90.",
        '{"max_tokens": 4096, "input_tokens": 12, "token_count": 3, "password": null, "secret": "", "pass": true}',
        "Order A-1001 (id 8842193, ZX-90417) costs $1,299.00 and ships on 2027-01-02 at 09:15:33, or 02.01.2027 10:00.",
        "At 1798865460 and 1798865460123 the score was 0.13800138000, in 2021 2022 2023 2024.",
        "The password is wrong. Basic information about the token limit. Bearer bonds. The author: Ann.",
        "/home/ann/src/ShoppingCartController/AbstractSingletonProxyFactoryBean2.java:120",
        "550e8400-e29b-41d4-a716-446655440000 3f786850e387550fdab836ed7e6dc881de23001b react@18.2.0 192.168.100.200",
        "订单20270102000123已发货\uff0c密码错误\uff0c请重试\u3002",
        "Use the password to log in. Your passport expires on 2031-05-17. See /s?q=%E8%AE%A2%E5%8D%95%2048213 for 5%.",
        "@app.route, task-runner-for-every-day, risk_assessment_report_final, 000123456",
    ],
)
def test_what_a_reader_needs_stays(text: str) -> None:
    assert mask(text) == [text]


def test_equal_values_have_equal_placeholders_within_a_run_only() -> None:
    phones = mask("13800138000", "+86 138-0013-8000", full_width("13800138000"), "13900139000")
    assert len(set(phones[:3])) == 1
    assert phones[3] != phones[0] != mask("13800138000", salt="another run")[0]
    assert len(set(mask("Ann@Example.com", "ann%40example.com"))) == 1


def test_a_secret_that_one_message_names_is_masked_in_the_others() -> None:
    asked, call = mask("Log in with hunter2xyz", '{"password": "hunter2xyz"}')
    assert asked == f"Log in with {json.loads(call)['password']}"


def test_the_users_patterns_and_function() -> None:
    masking = Masking(
        [r"EMP-\d+", re.compile("x*"), "张三\uff08经理\uff09"], lambda text: text.replace("Ann", "[name]")
    )
    [text] = mask(f"Ann is EMP-{full_width('12')}, under \\u5f20\\u4e09\uff08经理\uff09", masking=masking)
    assert PLACEHOLDER.sub("_", text) == "[name] is _, under _"


@pytest.mark.parametrize("function", [lambda text: 1 / 0, lambda text: None, lambda text: sys.exit(text)])
def test_a_function_that_fails_lets_nothing_through(function) -> None:
    assert mask("Ann", masking=Masking(function=function)) == [WITHHELD]


@pytest.mark.parametrize("value", ["sk-" + BODY, "ann@example.com", "4111111111111111", "BEGIN" + "ß" * 500 + "END"])
@pytest.mark.parametrize("filler", ["word ", "ann@example.org "], ids=["plain", "shrinking"])
def test_no_cut_leaves_the_start_of_a_value(value: str, filler: str) -> None:
    masking = Masking([r"BEGINß+END"], lambda text: PLACEHOLDER.sub("", text))
    for cut in (LONGEST_TEXT, 2 * LONGEST_TEXT):
        text = (filler * cut)[: cut - 9].rpartition(" ")[0].ljust(cut - 8) + value + " word" * 5000
        [_, (_, kept)] = lines(record(Trace().tool("read", {}, text), masking))
        assert value[:4] not in kept
        assert len(kept) <= LONGEST_TEXT


JSON = st.recursive(
    st.text() | st.integers() | st.sampled_from([value for _, value in CASES] + [13800138000, 4111111111111111]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "password", "tokens", "phone"]), inner),
    max_leaves=8,
)


@given(JSON, st.booleans())
def test_json_stays_json(value: object, ascii_only: bool) -> None:
    [text] = mask(json.dumps({"value": value}, ensure_ascii=ascii_only))
    assert json.loads(text).keys() == {"value"}
    assert not [value for _, value in CASES if value in text]


@given(st.text(st.characters(codec=None) | st.sampled_from("\\u\"'{[@+0139 :=")))
def test_any_text_can_be_masked_and_sent(text: str) -> None:
    assert isinstance(mask(text, f"password={text}")[0], str)
