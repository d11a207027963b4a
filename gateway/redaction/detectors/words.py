"""The names that secrets go by, matched in any case, and the words that are merely said about secrets."""

import re

PASSWORD = (  # in bytes, `re` ignores only the case of ASCII
    "passwords?|passwd|passphrase|passcode|passwort|kennwort|wachtwoord|mot de passe|senha"
    "|contraseña|CONTRASEÑA|hasło|HASŁO|lösenord|LÖSENORD"
    "|пароль|Пароль|ПАРОЛЬ|密码|密 码|密碼|口令|授权码|助记词|パスワード|비밀번호|كلمة المرور"
)
PHRASE = "(?:seed|recovery|secret)[ _-]?(?:phrase|words)"
KEY = (
    "(?:api|access|secret|private|auth|licen[sc]e|encryption|signing|master|account|app|subscription|unseal|aes|jwt)"
    "[ _-]?key"
)
CJK_KEY = "密钥|秘钥|私钥|令牌|密鑰|金鑰|トークン|APIキー|토큰"
TOKEN = "(?:api|access|secret|private|auth|refresh|bearer|session|bot)[_-]?token"
# The cues of all that look near these words. Chinese that merely runs on after one gives no value.
A_PASSWORD = [
    rf"(?:{PASSWORD}|mnemonic)(?:是|为|は|는|[^\xe3-\xe9]|\z)",
    PHRASE,
]

# What is said of a password, as against what one is.
_ORDINARY = """
    about above absent again almost already also always an and another any as at available back bad bcrypt been being
    below best blank both broken built by bytes can case changed chosen clear common complex correct correctly default
    different does done due easy either else empty enough equal ever exactly expired fake false field fields file fine
    first for forgotten found from given gone good great hard hash here hidden how in incorrect indeed input insecure
    inside instead int invalid is it its just kept key known last left less like long longer lost low made manager match
    mine more much must needed neither never new next nil no none not nothing now null number odd of off often ok okay
    old on one only or ours out over part password passwords plain plaintext policy prefix present private prompt
    protected public put random read ready really reset right run safe same secret secure seen sent set short shown
    simple something still stolen str string strong such sure taken text than that the their then there therefore these
    this token too true unique unknown unsafe unset up used usual valid very via visible weak weird what when where
    which while will with without worse written wrong yours
    argument attribute authentication automatically column form keyword method option parameter property variable
    falsch richtig leer ungültig abgelaufen nicht erforderlich zu incorrecte invalide requis vide trop incorrecta
    obligatoria
"""
_ORDINARY_WORDS = frozenset(_ORDINARY.encode().split())
_ORDINARY_ENDING = re.compile(rb"[a-z-]{3,8}(?:[^e]ed|ing|ly|[ai]ble|[st]ive|nal|[ao]ry|tion|ment|less|ic|ous|[ae]nt)")
_TECHNICAL = re.compile(
    rb"(?i)(?:hmac|sha|md|aes|des|rsa|pbkdf|argon|blake|pkcs|base|b|utf|latin|iso|cp|rfc|pep|cve|x|oauth|tls|ssl|ipv|http"
    rb"|u?int|float|win|python|py|urllib|boto|ed|curve|secp|[ehr]s|v|s|ec|k|ntlmv?|socks|krb|fido|i|gh|issue|scram-sha)"
    rb"[-#]?\d+(?:[a-z]{0,7}\d?)(?:-\w+)*|\d+-?(?:bits?|bytes?|char\w*|digits?|days?|st|nd|rd|th|fa|password)|0x\w+"
    rb"|\d{4}-\d\d-\d\dT\d+|(?-i:[A-Z]{2,}-\d+)|(?:user|host|server|node|db|test|arg|line|step|file|name|value|app)-?\d{1,2}"
    rb"|(?:new|old)?password\d"
)


def is_ordinary_word(word: bytes) -> bool:
    return (word := word.lower()) in _ORDINARY_WORDS or _ORDINARY_ENDING.fullmatch(word) is not None


def is_technical_term(word: bytes) -> bool:
    """Such as `sha256` or `32-byte`, which mix letters and digits as a password does."""
    return _TECHNICAL.fullmatch(word) is not None
