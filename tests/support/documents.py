"""PDF and DOCX files written from their specifications, and requests that attach them."""

import base64
import io
import zipfile

from support.gateway import CHAT, MESSAGES, RESPONSES, greeting

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RELATIONS = "http://schemas.openxmlformats.org/package/2006/relationships"
OFFICE_DOCUMENT = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
PICTURE = "q 600 0 0 800 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 /F /AHx ID 80> EI Q "  # it fills a page


def words(text):
    return f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET "


def pdf(*pages, field=None):
    """Each page is a content stream. `field` is the value of a form field on the first."""
    font = "<< /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    form = f"/AcroForm << /Fields [3 0 R] /DR {font} /DA (/F1 12 Tf) >>" if field else ""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V ({field}) /Rect [50 600 400 630] /F 4 >>",
    ]
    for index, content in enumerate(pages):
        notes = "/Annots [3 0 R]" if field and not index else ""
        box = f"/MediaBox [0 0 600 800] /Resources {font} /Contents {5 + 2 * index} 0 R {notes}"
        objects += [
            f"<< /Type /Page /Parent 2 0 R {box} >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, value in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{value}\nendobj\n"
    return f"{body}{table}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def paragraph(*runs):
    return "<w:p>" + "".join(f'<w:r><w:t xml:space="preserve">{run}</w:t></w:r>' for run in runs) + "</w:p>"


def table(*rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in cells) + "</w:tbl>"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def docx(body):
    main = f'<Relationship Id="r1" Type="{OFFICE_DOCUMENT}" Target="word/document.xml"/>'
    return zipped(
        {
            "_rels/.rels": f'<Relationships xmlns="{RELATIONS}">{main}</Relationships>',
            "word/document.xml": f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>',
        }
    )


def document_part(protocol, data, name="file", media_type="application/octet-stream"):
    encoded = base64.b64encode(data).decode()
    file = {"filename": name, "file_data": f"data:{media_type};base64,{encoded}"}
    source = {"type": "base64", "media_type": media_type, "data": encoded}
    return {
        CHAT: {"type": "file", "file": file},
        RESPONSES: {"type": "input_file", **file},
        MESSAGES: {"type": "document", "title": name, "source": source},
    }[protocol]


def attaching(protocol, model, *file):
    turns = [{"role": "user", "content": [document_part(protocol, *file)]}]
    return greeting(protocol, model, **{"input" if protocol == RESPONSES else "messages": turns})
