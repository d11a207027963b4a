"""Extracts the text of a PDF or a DOCX file.

It runs as a child process, from stdin to stdout, so that a file which crashes or stalls its parser costs only that.
"""

import html
import io
import re
import sys
import zipfile
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

if TYPE_CHECKING:
    import pypdfium2 as pdfium

Format = Literal["pdf", "docx"]

MAX_MEMORY_BYTES = 2 << 30
MAX_PAGES = 2000
MAX_XML_BYTES = 32 << 20
MAX_TEXT_CHARS = 8 << 20
STAMP_CHARS = 100  # a scanner's app may put this much real text on a scanned page
MAX_SCANNED_SHARE = 0.1  # of a PDF's pages, such as a cover; with more, the file is a scan
SCANNED_PAGE = "(This page is a picture, and is not shown.)"
MAX_LOGO_SHARE = 0.05  # of a page; pictures that cover more are worth a mention
HIDDEN_PICTURES = "(This page also has pictures, which are not shown.)"
# Mammoth's Markdown escapes punctuation, which would hide secrets from redaction. Its HTML is plain enough to strip.
HTML_AS_TEXT = (
    (r"(</p>|</h\d>)?</t[dh]>", " | "),
    (r"<tr>", "| "),
    (r" </tr>|</p>|</h\d>|<br />|<[uo]l>|</li>", "\n"),
    (r"<li\b[^>]*>", "- "),
    (r"<[^>]*>", ""),
)


class Extracted(Struct, frozen=True):
    """A document's text, or why it cannot be read. A scan has neither."""

    text: str | None = None
    fault: str | None = None  # completes a sentence that begins with the file's name


def extract(format: Format, data: bytes) -> Extracted:
    try:
        extracted = _read_pdf(data) if format == "pdf" else _read_docx(data)
    except Exception:  # a damaged file can provoke any exception in its parser
        return Extracted(fault=f"is damaged, or is not a {format.upper()} file")
    if len(extracted.text or "") > MAX_TEXT_CHARS:
        return Extracted(fault=f"holds over {MAX_TEXT_CHARS:,} characters. Send it in parts")
    return extracted


def _read_pdf(data: bytes) -> Extracted:
    try:
        import pypdfium2 as pdfium
    except ImportError:
        advice = "Add the extra minicpm-runtime[media]: in the checkout, run `scripts/setup media`"
        return Extracted(fault=f"is a PDF, and its decoder (pypdfium2) is not installed. {advice}")
    if b" obj" in data.rpartition(b"%%EOF")[2]:  # PDFium would silently read only the earlier pages
        return Extracted(fault="is damaged: the PDF is cut short")
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            return Extracted(fault="is an encrypted PDF. Send a copy that opens without a password")
        raise
    if len(document) > MAX_PAGES:
        return Extracted(fault=f"has {len(document):,} pages, and the limit is {MAX_PAGES:,}. Send it in parts")
    document.init_forms()
    pages = [_page_text(document, index) for index in range(len(document))]
    if not any(pages) or pages.count(SCANNED_PAGE) > MAX_SCANNED_SHARE * len(pages):
        return Extracted()
    return Extracted("\n\n".join(f"[Page {number}]\n{text}" for number, text in enumerate(pages, 1)))


def _page_text(document: "pdfium.PdfDocument", index: int) -> str:
    import pypdfium2 as pdfium

    page = document[index]
    if document.formenv:  # the values of form fields are not in the text layer until they are flattened into it
        page.flatten()
        page.close()
        page = document[index]
    text: str = page.get_textpage().get_text_range().strip()
    if not text:
        is_scanned = any(True for _ in page.get_objects())
    else:
        pictures = (picture.get_bounds() for picture in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
        covered = sum((right - left) * (top - bottom) for left, bottom, right, top in pictures)
        area = page.get_width() * page.get_height()
        is_scanned = len(text) < STAMP_CHARS and covered > area / 2
        if covered > MAX_LOGO_SHARE * area:
            text += f"\n{HIDDEN_PICTURES}"
    page.close()
    # PDFium marks a hyphen at the end of a line with U+FFFE.
    return SCANNED_PAGE if is_scanned else text.replace("\r\n", "\n").replace("\ufffe", "-")


def _read_docx(data: bytes) -> Extracted:
    import mammoth

    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    if not any(member.filename.startswith("word/") for member in members):
        return Extracted(fault="is an archive or an Office file other than DOCX. Send it as CSV, text or PDF")
    if sum(member.file_size for member in members if member.filename.endswith((".xml", ".rels"))) > MAX_XML_BYTES:
        return Extracted(fault=f"unpacks to over {MAX_XML_BYTES >> 20} MiB. Send it in parts")
    markup: str = mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda _: []).value
    for pattern, replacement in HTML_AS_TEXT:
        markup = re.sub(pattern, replacement, markup)
    return Extracted(html.unescape(markup).strip())


if __name__ == "__main__":
    if sys.platform == "linux":  # the others do not enforce this limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    result = extract("pdf" if sys.argv[1] == "pdf" else "docx", sys.stdin.buffer.read())
    sys.stdout.buffer.write(msgspec.json.encode(result))
