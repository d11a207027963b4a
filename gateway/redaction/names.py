"""The names that secrets go by. All are matched in any case."""

PASSWORD = (
    "pass(?:words?|wd|phrase|code|wort)|kennwort|wachtwoord|contraseña|mot de passe|senha|hasło|lösenord"
    "|пароль|Пароль|密码|密碼|口令|パスワード|비밀번호|كلمة المرور"
)
PHRASE = "(?:seed|recovery|secret)[ _-]?(?:phrase|words)"
KEY = "(?:api|access|secret|private|auth|licen[sc]e|encryption|signing|master|account|app|subscription)[ _-]?key"
TOKEN = "(?:api|access|secret|private|auth|refresh|bearer|session|bot)[_-]?token"
