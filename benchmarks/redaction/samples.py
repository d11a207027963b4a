"""Generated values in generated surroundings. The forms and labels are a model's; the values are Faker's, or random."""

import base64
import json
import random
import string

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from faker import Faker

EACH = 500
RANDOM = random.Random(22)
Faker.seed(22)
LOCALES = ("en_US", "en_GB", "de_DE", "fr_FR", "zh_CN", "ja_JP", "en_IN", "pt_BR", "es_ES", "ru_RU")
PEOPLE = [Faker(locale) for locale in LOCALES]
BANKS = [Faker(locale) for locale in ("en_GB", "de_DE", "fr_FR", "es_ES", "it_IT", "nl_NL", "pl_PL")]
ALNUM, HEX = string.ascii_letters + string.digits, "0123456789abcdef"
URL_SAFE, UPPER = ALNUM + "-_", string.ascii_uppercase + "234567"

ANYWHERE = (
    "Could you check {} for me?",
    "{}\n",
    "row 9\t{}\tpending",
    "a91;{};closed",
    "lookup('{}')",
    "ERROR [worker-3] bad input ({}), skipping",
    "確認してください：{}。",
    '{{"output":"ok\\r\\n{}\\r\\n"}}',
    '<input value="{}">',
    "> **{}**",
)
PASSWORD_FORMS = (
    "      - GF_SECURITY_ADMIN_PASSWORD={}\n",
    "mail.smtp.password={}\n",
    "  bind_password: {}\n",
    '{{"keyPassphrase":"{}"}}',
    'private static final String DB_PASS = "{}";',
    "ftp.login(user='a', password='{}')",
    "[client]\nuser = app\npassword = {}\n",
    "set SQLCMDPASSWORD={}\r\n",
    "mongosh --username a --password {} --quiet",
    "Temporary password: {}\nPlease change it.",
)
KEY_FORMS = (
    "export WEATHER_API_KEY={}\n",
    '$config["client_secret"] = "{}";',
    "Ocp-Apim-Subscription-Key: {}\r\n",
    "  botToken: '{}'\n",
    '{{"access_token":"{}","expires_in":3600}}',
    "https://api.example.test/v1/items?key={}&page=2",
    'webhook_secret = "{}"',
    "cli deploy --api-token={}",
    "-H 'authorization: bearer {}'",
    "<apiKey>{}</apiKey>",
)
SAID_FORMS = (
    "FYI the password on the staging VM is {} if you need it",
    "Our guest network's password is {}.",
    "Thanks! The new password was {}, right?",
    "I've updated the admin password to {} this morning",
    "username is kim and the password is {}",
    "(password: {})",
    "Its password should be {}\n",
    "use the password {} when it asks",
    "账号 kim，密码是{}。",
    "{} is the password for the laptop",
)
SETTING_FORMS = (
    "smtp:\n  password: {}\n  port: 25",
    "key_passphrase: {}\r\n",
    "[db]\npassword = {}\n",
    "- password: {} # old",
)
TABLE_FORMS = (
    "Title,Username,Password,URL\nMail,kim,x8y7z6,a.test\nShop,lee,{},b.test\n",
    "login_uri;login_username;login_password\r\na.test;kim;{}\r\n",
    "Here are the accounts:\n\n| Service | Login | Password |\n| --- | --- | --- |\n| CRM | kim | {} |\n",
    "host\tsecret\tnote\ndb\t{}\tnew\n",
    " login |  password  \n-------+------------\n kim   | {}\n(1 row)\n",
    "INSERT INTO account(id,password,active)\nVALUES\n  (7, '{}', true);",
    "name, password, role\nkim, {}, admin\n",
    "<tr><th>user</th><th>password</th></tr>\n<tr><td>kim</td><td>{}</td></tr>",
)
LOOSE_KEY_FORMS = (
    "302 Found -> https://app.example.test/oauth/done?code={}&state=af0",
    "client_id=web&code={}&grant_type=authorization_code",
    "Here is the token I generated: {}",
    "our API key for the sandbox is {}.",
    "MAPS_SERVICE={}\n",
    "service,api key\nmaps,{}\n",
    "Copy your secret now.\n\n    {}\n",
    "Client('{}').ping()",
)
URL_FORMS = ("mysql+pymysql://etl:{}@warehouse/db", 'url: "rediss://default:{}@cache.test:6380"', "ftp://u1:{}@[::1]/")
PHONE_FORMS = ("Mobile: {}", '{{"telephone": "{}"}}', "My phone number is {}.", "电话：{}")
TOKEN_SHAPES = (
    ("sk-proj-", URL_SAFE, 156),
    ("sk-ant-api03-", URL_SAFE, 95),
    ("sk-or-v1-", HEX, 64),
    ("sk-", HEX, 32),
    ("gsk_", ALNUM, 52),
    ("hf_", string.ascii_letters, 34),
    ("gho_", ALNUM, 36),
    ("github_pat_11", ALNUM + "_", 80),
    ("glpat-", URL_SAFE, 20),
    ("npm_", ALNUM, 36),
    ("pypi-AgEI", URL_SAFE, 150),
    ("AKIA", UPPER, 16),
    ("AIzaSy", URL_SAFE, 33),
    ("ya29.", URL_SAFE, 120),
    ("xoxp-1234567890-", ALNUM, 32),
    ("sk_live_", ALNUM, 24),
    ("whsec_", ALNUM, 32),
    ("dop_v1_", HEX, 64),
    ("shpat_", HEX, 32),
    ("hvs.", URL_SAFE, 90),
)


def chars(alphabet, length):
    return "".join(RANDOM.choices(alphabet, k=length))


def token():
    prefix, alphabet, length = RANDOM.choice(TOKEN_SHAPES)
    return prefix + chars(alphabet, length)


def jwt():
    claims = json.dumps({"sub": chars(HEX, 8), "exp": RANDOM.randrange(2**31)}).encode()
    parts = (b'{"alg":"RS256","typ":"JWT"}', claims, RANDOM.randbytes(RANDOM.choice((32, 64, 256))))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def private_keys():
    forms = serialization.PrivateFormat
    keys = (rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1()))
    written = [(key, form) for key in keys for form in (forms.PKCS8, forms.TraditionalOpenSSL, forms.OpenSSH)]
    written += [(ed25519.Ed25519PrivateKey.generate(), form) for form in (forms.PKCS8, forms.OpenSSH)]
    plain = serialization.NoEncryption()
    pems = [key.private_bytes(serialization.Encoding.PEM, form, plain).decode().strip() for key, form in written]
    return [pem.replace("\n", line_end) for pem in pems for line_end in ("\n", "\r\n", "\\n", "\n    ", " ")]


def generated_password():
    return PEOPLE[0].password(RANDOM.randint(8, 20), special_chars=RANDOM.random() < 0.5)


def chosen_password():
    words = PEOPLE[0].words(RANDOM.randint(1, 3))
    ending = RANDOM.choice(("", "1", "123", "2026", "!", "99!"))
    return RANDOM.choice(("", "-", "_")).join(RANDOM.choice((words, [word.title() for word in words]))) + ending


def coined_password():
    return "".join(PEOPLE[0].words(2))


def phone():
    """Without an extension, which is no secret."""
    return RANDOM.choice(PEOPLE).phone_number().partition("x")[0].strip()


def grouped(number):
    return RANDOM.choice((number, " ".join(number[start : start + 4] for start in range(0, len(number), 4))))


def samples():
    """Each is a kind, the text before, the value, and the text after."""
    keys = private_keys()
    kinds = {
        "provider keys and tokens": (token, ANYWHERE),
        "private keys": (lambda: RANDOM.choice(keys), ANYWHERE),
        "JWTs": (jwt, ANYWHERE),
        "URL credentials": (generated_password, URL_FORMS),
        "assigned keys with no prefix": (lambda: chars(RANDOM.choice((HEX, ALNUM, URL_SAFE)), 32), KEY_FORMS),
        "assigned passwords, generated": (generated_password, PASSWORD_FORMS),
        "assigned passwords, made of words": (chosen_password, PASSWORD_FORMS),
        "passwords in sentences": (lambda: RANDOM.choice((generated_password, coined_password))(), SAID_FORMS),
        "unquoted passwords of several words": (lambda: " ".join(PEOPLE[0].words(RANDOM.randint(3, 5))), SETTING_FORMS),
        "passwords in tables": (lambda: RANDOM.choice((generated_password, coined_password))(), TABLE_FORMS),
        "keys with no prefix, loosely named": (lambda: chars(RANDOM.choice((HEX, ALNUM)), 32), LOOSE_KEY_FORMS),
        "e-mail addresses": (lambda: RANDOM.choice(PEOPLE).email(safe=False), ANYWHERE),
        "phone numbers, labelled": (phone, PHONE_FORMS),
        "phone numbers, unlabelled": (phone, ANYWHERE),
        "card numbers": (lambda: grouped(PEOPLE[0].credit_card_number()), ANYWHERE),
        "IBANs": (lambda: grouped(RANDOM.choice(BANKS).iban()), ANYWHERE),
        "account numbers, labelled": (lambda: chars(string.digits, 10), ("acct # {}", '"routing_number": "{}"')),
    }
    for kind, (make, forms) in kinds.items():
        for _ in range(EACH):
            before, after = RANDOM.choice(forms).format("\0").split("\0")
            yield kind, before, make(), after
