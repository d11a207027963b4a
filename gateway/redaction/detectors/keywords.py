"""Lists the names that secrets go by, as patterns that are matched in any case."""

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
# The prefilter of detectors that look near these words. Chinese that merely runs on after one gives no value.
ANY_PASSWORD = rf"(?i)(?:{PASSWORD}|mnemonic)(?:是|为|は|는|[^\x{{3000}}-\x{{9fff}}]|\z)|{PHRASE}"
