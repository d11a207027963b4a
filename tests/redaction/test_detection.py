import base64
import json
import random
import re
import runpy
import string
import unicodedata
from pathlib import Path

import msgspec
import pytest

from minicpm_runtime.core.conversation import Message, Request, Text, ToolCall, ToolResult
from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway import redaction
from minicpm_runtime.gateway.config.file import parse_config
from minicpm_runtime.gateway.redaction.findings import RedactionError
from minicpm_runtime.gateway.redaction.memory import ValueMemory
from minicpm_runtime.gateway.redaction.placeholders import stored_key
from minicpm_runtime.gateway.redaction.prefilter import Prefilter
from minicpm_runtime.gateway.redaction.scanner import Scan, Scanner
from minicpm_runtime.gateway.redaction.settings import RedactionSettings
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.providers import HOSTED
from support.redaction import KIM, masked, new_redactor, noise, saying, texts_of

DASHES = "-" * 5
KEY_LINES = [noise(64, seed=line) for line in range(5)]
PEM = "\n".join(
    [f"{DASHES}BEGIN RSA PRIVATE KEY{DASHES}", *KEY_LINES, "AbCdEf==", f"{DASHES}END RSA PRIVATE KEY{DASHES}"]
)
JWT = ".".join(
    base64.urlsafe_b64encode(part).decode().rstrip("=") for part in (b'{"alg":"HS256"}', b'{"a":1}', b"s" * 32)
)
WORD = "tr0ub4dor-9"

FOUND = [
    *(
        ("use {} here", prefix + noise(36), "SECRET")
        for prefix in ("sk-", "sk-ant-api03-", "ghp_", "hf_", "AIza", "xoxb-")
    ),
    ("id {}.", "AKIA" + noise(16, string.ascii_uppercase), "SECRET"),
    ("cookie {};", JWT, "SECRET"),
    ("key:\n{}\nnext", PEM, "SECRET"),
    ('{{"private_key": "{}"}}', PEM.replace("\n", "\\n"), "SECRET"),
    ("cut short: {}\n[truncated]", "\n".join(PEM.split("\n")[:3]), "SECRET"),
    ("tls.data {}", base64.b64encode(PEM.encode()).decode(), "SECRET"),
    *(("postgres://app:{}@db.example.test:5432/x", word, "SECRET") for word in (WORD, "p%2Fq@r", "a/b#c9", "lower")),
    ("postgres://app:{}@db.example.test/x", "p@ss/w0rd#1", "SECRET"),
    ("https://oauth2:{}@git.example.test/a.git", WORD, "SECRET"),
    ("SMTP_PASSWORD={}", "abcd efgh ijkl mnop", "SECRET"),
    ("root:{}:19000:0:::", f"$6${noise(8)}${noise(86)}", "SECRET"),
    *((form, noise(32), "SECRET") for form in ("?X-Amz-Signature={}&next=1", "HASH_SALT={}", "GITHUB_PAT={}")),
    *(
        (form, "marmalade", "SECRET")
        for form in (
            "define('DB_PASSWORD', '{}');",
            "     3→password = {}",
            "+password = {}",
            "app.ini:7:password = {}",
            "JWT_SECRET_KEY={}",
            "DB_PASSWORD_PROD={} ./run",
            "machine example.test\n  login kim\n  password {}",
            "mongosh --password {}",
            "ENV DB_PASSWORD {}",
        )
    ),
    ("statuspage_token: {}", noise(32), "SECRET"),
    ('fbPageToken = "{}"', noise(24), "SECRET"),
    ("PAGE_TOKEN={}", WORD, "SECRET"),
    ("homepagetoken {}", noise(32), "SECRET"),
    ("redis://:{}@cache", WORD, "SECRET"),
    ("https://{}@git.example.test/a.git", noise(32), "SECRET"),
    ("https://{}:@git.example.test/a.git", noise(40, "0123456789abcdef"), "SECRET"),
    ("curl -u admin:{} localhost", WORD, "SECRET"),
    *(
        (form, WORD, "SECRET")
        for form in (
            "password={}",
            "export DB_PASSWORD='{}'",
            'clientSecret: "{}",',
            'api_key: str = "{}"',
            'config["password"] = "{}"',
            "  password: {}\n  user: app",
            "  password: |\n    {}\n",
            "- name: DB_PASSWORD\n  value: {}",
            'password = SecretStr("{}")',
            "<password>{}</password>",
            "Server=a;Pwd={};User Id=b",
            "/login?user=a&password={}&next=b",
            'os.system("PGPASSWORD={}")',
            "mysql --password {} -h db",
            "mysql -u root -p{} app",
            "docker login -u kim -p {} example.test",
            "redis-cli -h cache \\\n  -a {} ping",
            "echo '{}' | sudo -S true",
            "aws configure set aws_secret_access_key {}",
            'requests.get(url, auth=("kim", "{}"))',
            "process.env.JWT_SECRET || '{}'",
            'variable "db_password" {{\n  default = "{}"\n}}',
            'output "db_password" {{\n  value = "{}"\n}}',
            '{{"Name": "/db/password", "Type": "SecureString", "Value": "{}"}}',
            "db:5432:app:kim:{}",
            "DB_PASSWORD_READONLY={}",
            '"passwords": ["{}"]',
            "| password | {} |",
            "パスワードは{}です",
            "Пароль: {}",
            "ПАРОЛЬ: {}",
            "my password is {}.",
            "我的密码是{}，谢谢",
            "CREATE USER a IDENTIFIED BY '{}';",
            "Authorization: Bearer {}",
            '{{"log": "HOST=a\\nSECRET={}\\nPORT=1"}}',
            "\x1b[31mpassword\x1b[0m={}",
        )
    ),
    *(
        (form, "bluemonkey", "SECRET")
        for form in (
            "my password is {}, don't share it",
            "The password for the shared drive is now {}.",
            "Could you reset Dana's password to {}.",
            "log in as kim with password {}",
            "Password:\n{}\n",
            "数据库密码为{}，请保密",
            "     1\tpassword,user\n     2\t{},kim\n",
            'site;notes;Passwort\r\na;"two;\nlines";x\r\nb;;"{}"\r\n',
            '{{"rows":"user\\tpassword\\nkim\\t{}"}}',
            "| user | password |\n|---|---|\n| kim | `{}` |\n",
            "<tr><th>user</th><th>Password</th></tr>\n<tr><td>kim</td><td><b>{}</b></td></tr>",
            "USER   PASSWORD    ROLE\nkim    {}  admin\n",
            "INSERT INTO users (name, made, password) VALUES ('a', now(), NULL), ('o''k', now(), '{}');",
            "COPY users (id, passwd) FROM stdin;\n1\t{}\n",
        )
    ),
    *(
        (form, "seven tigers jump quietly", "SECRET")
        for form in ("wifi:\n  password: {}  # mine\n", "password = {}\n", "My passphrase is {}.")
    ),
    *(
        (form, WORD, "SECRET")
        for form in ("use {} as the password", "creds: kim/{}", 'find("password").send_keys("{}")', "zip -P {} a b")
    ),
    *(
        (form, noise(32), "SECRET")
        for form in ("/cb?state=1&code={}&scope=a", "the token for prod is {}", "id,token\n1,{}", "export WEATHER={}")
    ),
    *((form, noise(40), "SECRET") for form in ("{}\nPROXY=\n", "load('{}')", "https://rpc.example.test/v2/{}/status")),
    ("before\n{}\nafter", base64.encodebytes(noise(200).encode()).decode().strip(), "SECRET"),
    *(
        (form, noise(32, "0123456789abcdef"), "SECRET")
        for form in ("sdk.init('{}', opts)", "api_keys:\n  - {}\n", "https://a.test/bot/hook/{}", "令牌用这个 {}")
    ),
    ("it should be {} now", "Winter2024!", "SECRET"),
    *(
        (form, "TigerOtter798", "SECRET")
        for form in (
            "$ cat /run/secrets/db_password\n{}\n",
            "new Sequelize('shop', 'root', '{}')",
            "kim:{}@10.0.0.9:3128",
            "twine upload -u ci -p {} dist",
            "我把密码改成了{}，还是登不上",
            "apiVersion: v1\ndata:\n  smtp: {}\nkind: Secret\nmetadata:\n  name: mailer\n",
        )
    ),
    *(('{{"output": "user,password\\nkim,{}' + end + '", "exit_code": 0}}', WORD, "SECRET") for end in ("", "\\n")),
    ("Recovery codes:\n{0}\n{0}\nKeep them safe", "b9e90-1ec13", "SECRET"),
    *((form, "5550143", "PHONE") for form in ("ТЕЛЕФОН: {}", "手机：{}", "手机号 {}", "姓名,手机号\n张三,{}")),
    *((form, "4821", "SECRET") for form in ("my PIN is {}", "PIN码：{}", "验证码为：{}", "您的验证码{}，请勿泄露")),
    *((form, "482913", "SECRET") for form in ("{}是您的验证码", "{} is your verification code")),
    *(
        (form, "Zk39dk2lw", "SECRET")
        for form in ("CONTRASEÑA={}", "name,password,état\na,{},b", "a,password,,b\na,{},,b")
    ),
    ("| 服务 | 密钥 |\n|---|---|\n| a | {} |", noise(20), "SECRET"),
    *(
        (f"user,{headings}\na,{{}},b", "Zk39dk2lw", "SECRET")
        for headings in ("Password (temp),x", "Password (expires in 90 days),x", "password,金额（元）")
    ),
    ("name,password\nkim,{}", "482913%", "SECRET"),
    ("name,Account number (USD)\nkim,{}", "8122085044", "BANK"),
    ("kind: Secret\n# --- values ---\ndata:\n\n  a: ${{A}}\n\n# and\n  b: {}\ntype: Opaque", "bluemonkey", "SECRET"),
    ("see {} ok", "8613800138000", "PHONE"),
    ("姓名,卡号,开户行\n张三,{},工行", "5550143987", "CARD"),
    *((form, "5550143", "PHONE") for form in ("姓名,联系电话\n张三,{}", "Имя,Телефон\nИван,{}", "电话号码是{}")),
    *(("see {} ok", n, "PHONE") for n in ("8 (466) 355-71-14", "(11) 96233-7443", "07700900123", "0049 30 1234567")),
    *((form, "2025550143", "PHONE") for form in ("reach her at {}", "name,phone\nkim,{}")),
    ("paid by {}", "6759 1306 8812", "CARD"),
    ("password={}", 'a"b\\tc9', "SECRET"),
    ("PASSWORD={}", "sunshine", "SECRET"),
    ('{{"out": "password: {}\\nb: 1"}}', "correct horse battery staple", "SECRET"),
    ('passphrase = "{}"', "correct horse battery staple", "SECRET"),
    ('{{\\"password\\": \\"{}\\"}}', 'a\\\\\\"bc9', "SECRET"),
    *(("to <{}>,", address, "EMAIL") for address in (KIM, "o'neil+x@a.example.test", "josé@münchen.example")),
    *(("ring {} now", n, "PHONE") for n in ("+1 202 555 0143", "(202) 555-0143", "+442079460958", "020 7946 0958")),
    ("请打{}谢谢", "13800138000", "PHONE"),
    ("phone: {}", "5550143", "PHONE"),
    *(("2024 {} 12/29", n, "CARD") for n in ("4111 1111 1111 1111", "5555-5555-5555-4444", "378282246310005")),
    *(
        ("pay {} BIC X", n, "BANK")
        for n in ("DE89 3704 0044 0532 0130 00", "BE68 5390 0754 7034", "GB82WEST12345698765432")
    ),
    ("account number: {}", "12345678", "BANK"),
]

UNTOUCHED = [
    f'"integrity": "sha512-{noise(86)}==", "fileId": "{noise(33)}", pi_{noise(24)}',
    "_ZN2at4_ops10add_Tensor4callERKNS_6TensorE XLMRobertaXLForSequenceClassificationV2",
    "kind: Secret\n---\napiVersion: v1\nkind: ConfigMap\ndata:\n  level: debug\n",
    "suite,Pass (%),Fail\nunit,100,0\nslow,97.5%,2",
    "suite,Pass,Fail\nunit,97%,3%",
    "user,Password (last changed)\nkim,2024-01-02",
    "INSERT INTO u (name, password) VALUES (:name, :pw_hash), (@name, @pw_hash)",
    """run("INSERT INTO u (name, password) VALUES ('" + name + "', '" + given + "')")""",
    "    user, password, host,\n    port, timeout, options,\n",
    "day,Card (USD),Cash\nMon,12345.60,1.50",
    "sql = `INSERT INTO u (name, password) VALUES (${row['name']}, ${row['passwd_plain']})`",
    "sql = 'INSERT INTO u (name, password) VALUES (?, ' +\n '?)';\nrun(sql);\nlog('done');",
    "connect(password=password)",
    "password = getpass()",
    'password = os.environ["DB_PASSWORD"]',
    "self.token = token",
    "def login(password: str, api_key: Optional[str] = None):",
    "password: The user's password.",
    'input("Password: ") + ("x")',
    '"password=" + given + "&a=1"',
    "PASSWORD=${DB_PASSWORD}",
    'password: "{{ vault_password }}"',
    "api_key=<your key>",
    "PWD=/home/app",
    'eos_token = "<|im_end|>"',
    'cache_key = "layers.0.attention"',
    "max_tokens=4096",
    '{"nextPageToken": "q7Zr2KxP9bTn4LmW8cVd3YhJ6sFg1AeU", "next": "Zr2q7KxP9bTn4LmW8cVd3YhJ6sFg1AeU"}',
    "My password is wrong. The password is hashed with sha256, and the password for db01-prod is required.",
    "    password: secret to log in with\n    password = given or default\n",
    "    user, password, host\n) = parts\n",
    "?code=404 GIT_COMMIT=3f2a9c1e5b7d9f0a2c4e6b8d0f1a3c5e7b9d1f2a 2147483647",
    "password_input = widget2.value\nsecret_key_bytes = sha256_digest",
    "PASSWORD_MIN_LENGTH=12 PASSWORD_FILE=secrets2.txt API_KEY_HEADER=X-Api-V2",
    'env.get("DB_PASSWORD", fallback) or process.env.DB_PASSWORD || config.db',
    'fields = ("password", "username")',
    "docker run -p 8080:80 app; docker login -p $TOKEN; the --password option is needed",
    "postgres://app:${PASSWORD}@localhost/x",
    "http://localhost:8080/@scope/package",
    "git@github.com:a/b.git icon@2x.png react@18.2.0",
    "sk-learn-compatible-estimator re_compile_with_all_flags",
    f'if line == "{DASHES}BEGIN PRIVATE KEY{DASHES}":',
    "0.4111111111111111 4111111111111112 1700000000000 2024-01-02 10:11:12 +0100 192.168.100.1000",
]


@pytest.mark.parametrize(("form", "value", "label"), FOUND, ids=range(len(FOUND)))
def test_exactly_the_value_is_masked(form, value, label):
    assert masked(form.format(value)) == form.format(f"<{label}>")


@pytest.mark.parametrize(
    "form",
    [
        *("N=V", "N = V", 'N = "V"', "N : V", "'N' => 'V'", '"N": "V"', "--N=V", "<N>V</N>", "N: &a V", 'N <- "V"'),
        *('N: Final = "V"', 'var N string = "V"', 'char N[] = "V";', 'N = (\n    "V"\n)', "    12\tN = V", "-  N: V"),
    ],
)
def test_every_name_works_in_every_form(form):
    redactor = new_redactor()
    for name in ("password", "api_key", "apiKey", "GITHUB_TOKEN", "accessToken", "SECRET_KEY_BASE", "API_TOKEN_CI"):
        redactor.memory = ValueMemory()
        named = form.replace("V", "{}").replace("N", name)
        assert masked(named.format(noise(24)), redactor) == named.format("<SECRET>")


SHOWN = {
    "plainly": str,
    "by cat -n": lambda text: numbered(text, "{:6}\t"),
    "by an editor": lambda text: numbered(text, "{:05}| "),
    "by grep": lambda text: numbered(text, "conf/app.txt:{}:"),
    "in a diff": lambda text: "@@ -0,0 +1 @@\n" + numbered(text, "+"),
    "in JSON": lambda text: json.dumps({"output": numbered(text, "{}: ")}),
}


def numbered(text, gutter):
    return "".join(gutter.format(number) + line for number, line in enumerate(text.splitlines(keepends=True), 1))


@pytest.mark.parametrize("how", SHOWN)
def test_a_value_on_another_line_than_its_name_is_masked_behind_any_gutter(how):
    redactor, show = new_redactor(), SHOWN[how]
    for form in (
        "env:\n  - name: DB_PASSWORD\n    value: V\n",
        '{\n  "name": "DB_PASSWORD",\n  "value": "V"\n}\n',
        "machine db.test\n  login kim\n  password V\n",
        'API_KEY = (\n    "V"\n)\n',
        "INSERT INTO users (id, password) values\n(1, 'V');\n",
        "id\tpassword\tnote\n1\tV\tfirst\n2\tV\tsecond\n",
        "user,password\nkim,V\n",
        "user,password\nann,\n\nkim,V\n",
        "user,password,note\nkim,V\nann,,new\n",
        "user,password,note,\nkim,V,new,\n",
        "user;password;;\r\nkim;V;;\r\n",
        "user,password\rann,\rkim,V\r",
        "   user  password\n0   kim  V\n",
        "id  password  \n--  ----------\n1   V\n",
        "id  long admin password\n1   V       \n",
        "  password  \n------------\n V\n(1 row)\n",
        "+----------+\n| password |\n+----------+\n| V |\n+----------+\n",
        "db.test:6432:app:kim:V\nthe end\n",
    ):
        redactor.memory = ValueMemory()
        text = show(form)
        assert masked(text.replace("V", WORD), redactor) == text.replace("V", "<SECRET>")


@pytest.mark.parametrize("how", ["plainly", "by cat -n", "in JSON"])
def test_a_value_is_masked_wherever_it_lies_in_a_long_text(how):
    redactor, filler = new_redactor(), "nothing to see\there\n"
    form = "- name: DB_PASSWORD\n  value: V\n\nuser,password\n" + "kim,V\n" * 3 + "the end\n"
    for lines in range(120, 240, 3):
        redactor.memory = ValueMemory(max_bytes=0)
        shown = SHOWN[how](filler * lines + form + filler * 30).split("V\\" if how == "in JSON" else "V\n")
        ending = "\\" if how == "in JSON" else "\n"
        text = "".join(f"{piece}pw{number}-x9{ending}" for number, piece in enumerate(shown[:-1])) + shown[-1]
        assert masked(text, redactor) == f"<SECRET>{ending}".join(shown)


@pytest.mark.parametrize("filler", ["nothing to see ", '"plain",'])
def test_a_value_is_masked_whole_wherever_it_lies_in_a_very_long_line(filler):
    redactor, token = new_redactor(), JWT + noise(900)
    for before in range(3000, 5200, 37):
        redactor.memory = ValueMemory(max_bytes=0)
        form = (filler * 1000)[:before] + " my password is {}, ring {} with {} " + filler * 1500
        expected = form.format("<SECRET>", "<PHONE>", "<SECRET>")
        assert masked(form.format("bluegiraffe", "+1 202 555 0143", token), redactor) == expected


plainly_and_in_json = pytest.mark.parametrize(
    "show", [str, lambda text: json.dumps({"output": text})], ids=["plainly", "in JSON"]
)
CELLS = [
    *(
        r"'O\'Brien'",
        r"'the dogs\', cats'",
        r"'Chris\''",
        r"'it is \'so\' (or not'",
        r"'f(\'a\')'",
        r"'[\'a\', \'b\']'",
    ),
    *(r"'C:\'", r"'C:\\'", "''", "'o''k'", "'Al'::text", "N'a, (b'", "_binary'a,b'", '"Al, Bo"', "'a;\nb'"),
    *("ST_Point(round(1.5), 'a)')", "ARRAY['a', 'b']", "'a' || 'b,'", "CAST('a' AS text)", "now() + interval '1' day"),
    *("$$it's, so$$", "$a$it's$a$", "'a' # so\n"),
    *("'a' /* it's so, */", "'a' -- it's so,\n", "'" + "so it goes, " * 900 + "'", "0x" + "00" * 900),
]


@plainly_and_in_json
@pytest.mark.parametrize("cell", CELLS, ids=range(len(CELLS)))
def test_no_cell_of_an_insert_hides_the_later_ones(cell, show):
    rows = f"(1,{cell},'V1'),(2,{cell},'V2'), -- and\n(3,NULL,'V3')"
    form = show(f"INSERT INTO users (id, note, password) VALUES {rows};")
    assert masked(form.replace("'V", "'bluemonkey")) == re.sub(r"V\d", "<SECRET>", form)


@plainly_and_in_json
@pytest.mark.parametrize("escapes", [{"'": "''"}, {"'": r"\'", "\\": r"\\", "\n": r"\n"}], ids=["standard", "MySQL"])
@pytest.mark.parametrize(("comma", "gap"), [(",", "),("), (", ", "),\n(")], ids=["tight", "spaced"])
def test_no_password_is_left_in_a_dump_of_any_text(comma, gap, escapes, show):
    chance, pieces = random.Random(0), ["'", "' ", "', ", "so", "it goes", ", ", "(", ")", ";", "\\", "\n", '"', "--"]

    def note():
        return "'" + "".join(chance.choices(pieces, k=4)).translate(str.maketrans(escapes)) + "'"

    rows = gap.join(comma.join([str(row), note(), f"'monkey{row}'", note()]) for row in range(200))
    dump = show(f"INSERT INTO u (id, a, password, b) VALUES ({rows});")
    assert "monkey" not in masked(dump, new_redactor(ValueMemory(max_bytes=0)))


@pytest.mark.parametrize("start", ["INSERT INTO u (name, password, bio, age) VALUES ", ""])
def test_lines_of_an_insert_may_be_cut_short(start):
    line = "('a', '{}', 'long... [truncated]\n"
    form = "INSERT INTO u (name, password, bio, age) VALUES " + line + (start + line) * 7
    assert masked(form.format(*(f"bluemonkey{n}" for n in range(8)))) == form.replace("{}", "<SECRET>")


@pytest.mark.parametrize("value", ["HASHBYTES('SHA2_256', 'bluemonkey')", "'bluemonkey' /* temp */"])
def test_an_expression_in_a_secret_column_is_masked_whole(value):
    form = "INSERT INTO u (name, password) VALUES ('kim', {});"
    assert masked(form.format(value)) == form.format("<SECRET>")


def test_a_very_long_cell_does_not_end_a_csv_table():
    form = 'note,password\n"' + "so it goes\n" * 4000 + '",{}\nb,{}\n'
    assert masked(form.format("bluemonkey", "redgiraffe")) == form.format("<SECRET>", "<SECRET>")


@pytest.mark.parametrize(
    "form", ["apiVersion: v1\nkind: Secret\nPAD\ndata:\n  a: V\n", "data:\n  a: V\nPAD\nkind: Secret"]
)
def test_a_kubernetes_secrets_data_may_lie_far_from_its_kind(form):
    form = form.replace("PAD", "metadata:" + "\n  note: nothing to see" * 400)
    assert masked(form.replace(": V", f": {WORD}")) == form.replace(": V", ": <SECRET>")


def test_every_secret_of_a_long_list_is_masked():
    form = "items:\n" + "- apiVersion: v1\n  data:\n    a: {}\n  kind: Secret\n" * 900
    values = [f"monkey{number}x" for number in range(900)]
    assert masked(form.format(*values), new_redactor(ValueMemory(max_bytes=0))) == form.replace("{}", "<SECRET>")


def test_masking_a_long_value_brings_the_rest_of_a_manifest_within_reach():
    form = "# nothing to see\n" * 60 + "kind: Secret\n" + "type: Opaque\n" * 150 + "data:\n  a: {}\n  b: {}\n"
    assert masked(form.format(noise(20_000), WORD)) == form.format("<SECRET>", "<SECRET>")


def test_a_random_id_is_left_alone_and_passes_the_check():
    call = ToolCall(noise(32), "read", "{}")
    turns = [Message("assistant", [call]), Message("tool", [ToolResult(call.id, [Text(noise(32, seed=1))])])]
    redacted = new_redactor().redact(Request("model", turns))
    assert redacted.request.messages[0].parts == [call] and redacted.counts == {"random": 1}
    redacted.check(msgspec.json.encode(CHAT.encode_request(redacted.request, HOSTED, [])))


def test_an_anchored_pattern_holds_in_a_calls_arguments():
    request = Request("model", [Message("assistant", [ToolCall("c1", "read", '{"ticket":"ACME-12"}')])])
    assert new_redactor(patterns=[r"^ACME-\d+$"]).redact(request).counts == {"operator": 1}


@pytest.mark.parametrize("gutter", ["     7\t", "    12→", "+", "-"])
def test_a_key_is_restored_without_the_gutter_that_it_was_shown_in(gutter):
    redacted = new_redactor().redact(saying("\n".join(gutter + line for line in PEM.split("\n"))))
    (shown,) = texts_of(redacted)
    assert not any(line in shown for line in PEM.split("\n"))
    assert redacted.restore_text("\n".join(line.removeprefix(gutter) for line in shown.split("\n"))) == PEM


@pytest.mark.parametrize("text", UNTOUCHED, ids=range(len(UNTOUCHED)))
def test_code_is_left_alone(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("before", "address", "after"),
    [
        ("请发给", KIM, "谢谢"),
        ("🙂🙂 ", KIM, ""),
        ("", "kim@\u200bexample.test", ""),
        ("メールは", "ｋｉｍ＠ｅｘａｍｐｌｅ．ｔｅｓｔ", "です"),
        ("أرسل إلى ", "k\u00adim@exam\u2060ple.test", " شكرا"),
        ("?to=", "kim%40example.test", "&a=1"),
        ("<b>", "kim&#64;example.test", "</b>"),
        ('{"a": "x\\n', "kim\\u0040example.test", '\\n"}'),
        ('"{\\"a\\": \\"x\\\\n', "\\\\u006bim@example.test", '\\"}"'),
    ],
)
def test_an_address_is_found_in_any_script_and_spelling(before, address, after):
    assert masked(before + address + after) == f"{before}<EMAIL>{after}"


def test_the_operators_own_patterns_and_literals():
    literals = ["Project Falcon", "Zoë (ops)", "nancy", 'a"b\\c']
    redactor = new_redactor(patterns=[r"\bACME-\d+", r"badge (?P<value>\d+)"], literals=literals, allow=[KIM])
    assert masked("ACME-12, badge 77, PROJECT\n falcon", redactor) == "<PRIVATE>, badge <PRIVATE>, <PRIVATE>"
    assert masked(unicodedata.normalize("NFD", "ZOË (ops)"), redactor) == "<PRIVATE>"
    assert (
        masked(json.dumps(["\nACME-3", "Zoë (ops)", 'a"b\\c']), redactor)
        == '["\\n<PRIVATE>", "<PRIVATE>", "<PRIVATE>"]'
    )
    assert masked("1\tthe Project\n2\tFalcon\n", redactor) == "1\tthe <PRIVATE>\n"
    assert masked(r"C:\users\nancy", redactor) == r"C:\users\<PRIVATE>"
    assert masked(f"{KIM} lee@example.test", redactor) == f"{KIM} <EMAIL>"


@pytest.mark.parametrize(
    ("form", "written"),
    [
        *(("class {}Client:", name) for name in ("ProjectFalcon", "projectFalcon")),
        *(("see {}.txt", name) for name in ("project_falcon", "PROJECT-FALCON", "project.falcon", "project/falcon")),
        *(("?q={}&a=1", name) for name in ("Project+Falcon", "Project%20Falcon", "Jos%C3%A9+M%C3%BCller")),
        *(("# for {} only", f"Project\n{sign}Falcon") for sign in ("# ", "    // ", " * ", "> ", "-- ")),
        ('print("for {} only")', 'Project "\n      "Falcon'),
        *(("关于{}的报告", name) for name in ("猎鹰 计划", "猎鹰\n计划", "猎鹰·计划", "猎 鹰 计 划")),
        *(("<b>{}</b>", name) for name in ("Jos&eacute; M&uuml;ller", "Jos&#233;&nbsp;M&#xFC;ller", "Jose Muller")),
        ('modified: "docs/{}.md"', r"\347\214\216\351\271\260\350\256\241\345\210\222"),
        ('{{"out": "\\"docs/{}.md\\""}}', r"Jos\\303\\251 M\\303\\274ller"),
        ("b'{}'", r"Jos\xc3\xa9 M\xc3\xbcller"),
        *(("use {} now", name) for name in ("BLUEFIN_PROD", "bluefin prod", "Night Jar", "O'Neil", "C++ team")),
    ],
)
def test_a_literal_is_masked_however_it_is_joined_wrapped_or_escaped(form, written):
    literals = ["Project Falcon", "猎鹰计划", "José Müller", "bluefin-prod", "NightJar", "O’Neil", "C++ Team"]
    assert masked(form.format(written), new_redactor(literals=literals)) == form.format("<PRIVATE>")


def test_a_short_or_numeric_literal_is_not_found_in_other_words():
    text = "falling for Joseph, 101.2.3 &unknown; 10123"
    assert masked(text, new_redactor(literals=["Al Li", "José", "10.1.2.3"])) == text


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"Kunde (?P<value>\w+)", "Kunde Müller, Kunde Иванов", "Kunde <PRIVATE>, Kunde <PRIVATE>"),
        (r"Kunde (?P<value>[\w-]+)\b", "Kunde Groß-José.", "Kunde <PRIVATE>."),
        (r"Kunde\W+(?P<value>[^\W\d]+)", "Kunde: Özil7", "Kunde: <PRIVATE>7"),
        (r"\bÖzil\b", "Özil, nicht Özils", "<PRIVATE>, nicht Özils"),
        (r"\b猎鹰\b", "关于猎鹰的", "关于<PRIVATE>的"),
        (r"\bACME-\d+\b", "工单ACME-12已关闭 XACME-13", "工单<PRIVATE>已关闭 XACME-13"),
        (r"badge (?P<value>\d+)|B-\d+", "badge 7, B-8", "badge <PRIVATE>, <PRIVATE>"),
        (r"/home/\w+/", "cd /home/zoë/src", "cd <PRIVATE>src"),
        (r"C:\\work|\Q\w\E", r"C:\work \w", "<PRIVATE> <PRIVATE>"),
    ],
)
def test_an_operators_pattern_knows_the_words_of_every_script(pattern, text, expected):
    assert masked(text, new_redactor(patterns=[pattern])) == expected


@pytest.mark.parametrize(
    "form",
    [
        *("completed failure CI main push {}", "completed\tsuccess\tFix\tCI\tmain\tpull_request\t{}\t1m2s"),
        *("X  修复登录  CI  main  schedule      {}  45s", "gh run view {} --log", "gh run view --job {}"),
        *('{{"databaseId": {}}}', '{{"id":{}}}', "GITHUB_RUN_ID={}", "✓ test in 5s (ID {})", "order #{}"),
        *("wrote {} bytes", "max_size = {}"),
    ],
)
def test_an_id_or_a_size_is_not_taken_for_a_mobile_number(form):
    assert masked(form.format(18234567892)) == form.format(18234567892)


@pytest.mark.parametrize("form", ["电话 {}", "{}", "user_id: {}", "WeChat ID: {}", "the SMS job failed for {}"])
def test_a_bare_mobile_number_is_masked_where_nothing_calls_it_an_id(form):
    assert masked(form.format(13812345678)) == form.format("<PHONE>")


def test_the_prefilter_hides_no_match(monkeypatch):
    cases = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/redaction/cases.py"))["cases"]
    texts = ["".join(pieces) for name in ("seen", "unseen") for _, pieces in cases(name)]
    texts += [show(form.format(value)) for form, value, _ in FOUND for show in SHOWN.values()]

    def findings(scanner):
        scans = [Scan([("", text)], set()) for text in texts]
        for scan in scans:
            scan.run(scanner.find)
        return [(text, scan.findings()) for text, scan in zip(texts, scans, strict=True)]

    filtered = findings(Scanner(RedactionSettings()))
    monkeypatch.setattr("re2.Set.Match", lambda *_: None)  # as when RE2 runs out of memory, so that every detector runs
    assert list(Prefilter(["a", "b"]).matching(b"c")) == ["a", "b"]
    assert [each for each in findings(Scanner(RedactionSettings())) if each not in filtered] == []


@pytest.mark.parametrize(
    ("keyword", "unit"),
    [
        *(("Password:", gap) for gap in ("\r\n", "\n ", "\\n")),
        *(("password=" + "a1" * 70, "\\"), ("<tr><th>password</th></tr><tr><td>", " "), ("user", ", name")),
    ],
)
def test_a_long_run_after_a_keyword_is_scanned_to_its_end(keyword, unit):
    """With a backtracking pattern these take an hour, not a second. benchmarks/redaction/growth.py tries many more."""
    assert masked(f"{keyword}{unit * (1_000_000 // len(unit))}, password\n{KIM}").endswith("<EMAIL>")


def test_ungrouped_digits_are_a_phone_number_only_in_the_regions_named():
    assert masked("2025550143 13800138000") == "2025550143 <PHONE>"
    assert masked("2025550143 13800138000", new_redactor(phone_regions=["us"])) == "<PHONE> 13800138000"


def test_text_that_was_scanned_before_is_still_searched_for_values_learnt_since():
    redactor, history = new_redactor(), f"login({WORD}) {KIM}"
    assert masked(history, redactor) == f"login({WORD}) <EMAIL>"
    masked(f"password={WORD}", redactor)
    assert masked(history, redactor) == "login(<SECRET>) <EMAIL>"


def test_the_gateways_own_keys_need_no_detector():
    assert masked("it is plain-old-words", new_redactor(own_keys=["plain-old-words"])) == "it is <SECRET>"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("patterns = ['(?<=Falcon)x']", "no lookaround"),
        ('patterns = ["\\bFalcon"]', "single quotes"),
        *((f"patterns = ['{typed}']", "delimiters") for typed in (r"/Falcon-\d+/i", r"/Falcon\/x/", 'r"Falcon"')),
        ("patterns = ['(Falcon)?']", "matches empty"),
        (r"patterns = ['Falcon\w{1,1000}-\w{1,1000}']", "too large"),
        ("literals = ['F']", "one character"),
        ("phone_regions = ['UK']", "two-letter"),
    ],
)
def test_a_wrong_setting_is_explained_without_being_quoted(line, advice):
    with pytest.raises(ConfigError, match=advice) as refusal:
        parse_config(f"[redaction]\n{line}")
    assert "Falcon" not in str(refusal.value)


def test_placeholders_are_stable_distinct_and_keyed():
    kim, lee = texts_of(new_redactor().redact(saying(KIM, "lee@example.test")))
    assert kim != lee and len(kim) == len("[[EMAIL_]]") + 16
    assert texts_of(new_redactor().redact(saying("a", "lee@example.test", "b", f"{KIM}!"))) == [
        "a",
        lee,
        "b",
        f"{kim}!",
    ]
    assert texts_of(new_redactor(key=b"another").redact(saying(KIM))) != [kim]


def test_the_key_is_kept_for_its_owner_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(tmp_path))
    assert stored_key() == stored_key()
    assert (tmp_path / "redaction-key").stat().st_mode & 0o077 == 0


def test_masked_text_is_not_masked_again():
    redactor = new_redactor(patterns=[r"\d{3}", r"id: (?P<value>\S+)"], literals=["EMAIL"])
    once = texts_of(redactor.redact(saying(f'password="{WORD}" key="to:{KIM}" id: x', f"a://b:{WORD}@c")))
    assert texts_of(redactor.redact(saying(*once))) == once


def test_memory_is_bounded_and_keeps_secrets_longest():
    redactor = new_redactor(memory := ValueMemory(max_bytes=5000))
    masked(f"password={WORD}", redactor)
    for first in range(0, 1000, 100):
        numbers = " ".join(f"phone: 7770{number:04}, again 7770{number:04}" for number in range(first, first + 100))
        assert "7770" not in masked(numbers, redactor)  # more than there is room for, and yet all masked
        assert memory.held_bytes <= 5000
    assert masked(f"{WORD} 77700000", redactor) == "<SECRET> 77700000"


def test_a_remembered_word_is_not_masked_inside_others():
    shown = masked("PASSWORD=dragon\nDB_PASSWORD=postgres\n\ndragon, snapdragon, postgres")
    assert shown.endswith("\n<SECRET>, snapdragon, <SECRET>")


@pytest.mark.parametrize(("limit", "at_the_limit"), [("redactor.MAX_TEXT_BYTES", 70), ("findings.MAX_VALUES", 10)])
def test_too_much_to_scan_is_refused(monkeypatch, limit, at_the_limit):
    monkeypatch.setattr(f"minicpm_runtime.gateway.redaction.{limit}", at_the_limit)
    assert masked("k@b.cd " * 10) == "<EMAIL> " * 10
    with pytest.raises(RedactionError, match="send less"):
        masked("k@b.cd " * 11)


@pytest.mark.parametrize("form", ["{}", "a line\n" * 900 + "{}" + "\na line" * 900], ids=["alone", "in a long text"])
def test_a_value_that_masking_brings_to_light_is_masked_too(form):
    redactor = new_redactor(patterns=[r"ACME-\d+", r"\bcorp"])
    assert masked(form.format("ACME-1corp"), redactor) == form.format("<PRIVATE><PRIVATE>")


def test_what_looks_like_a_value_only_when_cut_from_its_context_is_left_alone():
    for filler in range(380, 520, 7):
        form = (
            "{} " + "~" * filler + f" sha512-{noise(86)} " + "~" * 2000 + f" sha512-{noise(86)} " + "~" * filler + " {}"
        )
        assert masked(form.format(KIM, KIM)) == form.format("<EMAIL>", "<EMAIL>")


def test_no_group_is_repeated_possessively():
    """Before Python 3.11.5, `re` gets that wrong, and secrets go unfound. An atomic group does the same."""
    sources = Path(redaction.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if re.search(r"\)([*+?]|\{+[\d,]+\}+)\+", path.read_text("utf-8"))]
