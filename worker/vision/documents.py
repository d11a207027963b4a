"""Renders PDF pages with PDFium."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pypdfium2 as pdfium
from PIL import Image

from minicpm_runtime.worker.vision.layout import VIEW_SIDE, MediaError, Size
from minicpm_runtime.worker.vision.media_file import MediaFile, check_pages, checked_size

MAX_SCALE = 300 / 72  # 300 dots an inch

_pdfium_lock = threading.Lock()  # PDFium allows one thread at a time, even on different documents


def open_pdf(data: bytes, max_slices: int) -> MediaFile:
    """Opens a PDF. A page of any size is rendered with about as many pixels as its slices hold."""
    if b" obj" in data.rpartition(b"%%EOF")[2]:  # PDFium would silently show only the earlier pages
        raise MediaError("is damaged: the PDF is cut short")
    with _opened(data) as document:
        check_pages(len(document))
        points = [document.get_page_size(index) for index in range(len(document))]
    scales = [min(MAX_SCALE, VIEW_SIDE * math.sqrt(max_slices / (width * height))) for width, height in points]
    sizes = [Size(*(math.ceil(side * scale) for side in page)) for page, scale in zip(points, scales, strict=True)]
    return MediaFile(sizes, lambda _: (_render_page(data, index, scale) for index, scale in enumerate(scales)))


def _render_page(data: bytes, index: int, scale: float) -> Image.Image:
    with _opened(data) as document:
        document.init_forms()  # shows the values filled into form fields
        page = document[index]
        for embedded in page.get_objects(filter=[pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
            checked_size(*embedded.get_px_size())
        bitmap = page.render(scale=scale, extra_flags=pdfium.raw.FPDF_RENDER_LIMITEDIMAGECACHE)
        picture: Image.Image = bitmap.to_pil().convert("RGB")
        bitmap.close()
        return picture


@contextmanager
def _opened(data: bytes) -> Iterator[pdfium.PdfDocument]:
    with _pdfium_lock:
        try:
            document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise MediaError("is an encrypted PDF. Send a copy that opens without a password") from error
            raise
        try:
            yield document
        finally:
            document.close()
