"""Finds national id numbers that follow their label and pass their check, as python-stdnum knows it."""

import re
from collections.abc import Iterator
from importlib import import_module

from minicpm_runtime.gateway.redaction.detectors.base import PatternDetector
from minicpm_runtime.gateway.redaction.detectors.personal import group_ends
from minicpm_runtime.gateway.redaction.findings import Span

# Each module of stdnum, and the labels of its number. An underscore stands for any separator or none.
LABELS = {
    "us.ssn": r"ssn|social_security",
    "us.itin": r"itin",
    "ca.sin": r"sin|social_insurance",
    "gb.nhs": r"nhs",
    "au.tfn": r"tfn|tax_file",
    "cn.ric": r"身份证(?:号码?)?|公民身份号码|id_card",
    "kr.rrn": r"주민(?:등록)?번호|rrn",
    "jp.in_": r"マイナンバー|個人番号",
    "in_.aadhaar": r"aadhaa?r",
    "br.cpf": r"cpf",
    "mx.curp": r"curp",
    "es.nif": r"dni|nif|nie",
    "it.codicefiscale": r"codice_fiscale",
    "fr.nir": r"nir|sécurité_sociale",
    "de.idnr": r"steuer_id|idnr|identifikationsnummer",
    "nl.bsn": r"bsn|burgerservicenummer",
    "pl.pesel": r"pesel",
    "se.personnummer": r"personnummer",
    "fi.hetu": r"hetu|henkilötunnus",
}
_ANY_LABEL = "|".join(LABELS.values()).replace("_", "[ _-]?")
_LABELS = {name: re.compile(labels.replace("_", "[ _-]?"), re.IGNORECASE) for name, labels in LABELS.items()}
_TO_THE_NUMBER = re.compile(
    r"""(?i)(?:[ _-]?(?:number|num|no\.?|nr\.?))?(?: is|是|为|は)?(?:</?\w+>|[ \t:=#*|"'\\\x01]){0,12}"""
    r"(?P<number>(?-i:[A-Z]{0,6}\d(?:[ .+-]?[A-Z\d]){7,20}x?))".encode()
)


def _number(text: bytes, start: int, end: int) -> Iterator[Span]:
    if not text[max(start - 1, 0) : start].isalpha() and (found := _TO_THE_NUMBER.match(text, end)):
        label, first = text[start:end].decode(), found.start("number")
        # Imported only now, since some of the modules load tables.
        checks = [import_module(f"stdnum.{name}").is_valid for name, each in _LABELS.items() if each.fullmatch(label)]
        for last in group_ends(text, first, found.end()):
            if any(is_valid(text[first:last].decode()) for is_valid in checks):
                yield first, last
                return


DETECTORS = (PatternDetector("national_id", f"(?i){_ANY_LABEL}", _number),)
