"""Texts with labelled spans: public samples, and Faker's ids, names and addresses in model-written sentences."""

import json
import random
from pathlib import Path

from faker import Faker

EACH = 120
ID_LABELS = {
    "en_US": ("SSN", "social security number"),
    "en_GB": ("National Insurance number", "NINO"),
    "en_CA": ("SIN", "social insurance number"),
    "zh_CN": ("身份证号", "身份证"),
    "zh_TW": ("身分證字號",),
    "ko_KR": ("주민등록번호",),
    "pt_BR": ("CPF",),
    "es_ES": ("NIF", "DNI"),
    "it_IT": ("codice fiscale",),
    "fr_FR": ("numéro de sécurité sociale", "NIR"),
    "nl_NL": ("BSN",),
    "pl_PL": ("PESEL",),
    "sv_SE": ("personnummer",),
    "fi_FI": ("henkilötunnus",),
    "en_IN": ("Aadhaar",),
}
ID_MAKERS = {"pt_BR": "cpf", "es_ES": "nif", "en_IN": "aadhaar_id"}  # the others are Faker's `ssn`
OTHER_ID_LABELS = ("passport number", "driver's licence", "patient ID", "policy number", "tax ID")
ID_FORMS = (
    "{label}: {value}",
    "My {label} is {value}, can you fill in the form?",
    '{{"{label}": "{value}", "status": "open"}}',
    "Applicant approved ({label} {value}) on Monday.",
    "name,{label},plan\nLee,{value},basic\n",
    "- **{label}:** {value}\n- **Plan:** basic",
    "We could not match {label} no. {value} to a customer.",
    "<td>{label}</td><td>{value}</td>",
)
CHINESE_NAME_FORMS = (
    "请把合同发给{}，谢谢。",
    "收件人：{}",
    "我叫{}，想查询一下订单。",
    "{}说明天下午开会。",
    "客户{}投诉物流太慢。",
    "姓名：{}\n部门：财务",
)
CHINESE_ADDRESS_FORMS = ("地址：{}", "请寄到{}，周末有人。", "我住在{}。", "收货地址改为{}")


def public(folder, name, label, half):
    """Yields the texts of one half of a JSON-lines file, each with its spans of one label."""
    for line in Path(folder, name).read_text("utf-8").splitlines()[half::2]:
        row = json.loads(line)
        yield row["text"], [(start, end) for start, end, kind in row["spans"] if kind == label]


def _filled(form, value):
    start = form.index("\0")
    return form.replace("\0", value), [(start, start + len(value))]


def labelled_ids(half):
    """Yields national ids, and a fifth of other ids that have no checksum. Each half has forms of its own."""
    Faker.seed(half)
    rng, fakers = random.Random(half), {locale: Faker(locale) for locale in ID_LABELS}
    for number in range(EACH):
        locale = rng.choice(list(ID_LABELS))
        label, value = rng.choice(ID_LABELS[locale]), getattr(fakers[locale], ID_MAKERS.get(locale, "ssn"))()
        if number % 5 == 0:
            shape = rng.choice(("?########", "#########", "??-#######"))
            label, value = rng.choice(OTHER_ID_LABELS), fakers["en_US"].bothify(shape).upper()
        yield _filled(rng.choice(ID_FORMS[half::2]).format(label=label, value="\0"), value)


def chinese(kind, half):
    """Yields names or addresses. Each half has forms of its own."""
    Faker.seed(half)
    rng, faker = random.Random(half), Faker("zh_CN")
    for _ in range(EACH // 2):
        forms = CHINESE_NAME_FORMS if kind == "name" else CHINESE_ADDRESS_FORMS
        value = faker.name() if kind == "name" else faker.address().split()[0]
        yield _filled(rng.choice(forms[half::2]).format("\0"), value)
