"""Files as people save them decode to what a viewer shows, and bad ones are refused by name."""

import io
import socket
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

import minicpm_runtime
from minicpm_runtime.core.conversation import Media
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.worker.vision.attachments import digest_of, name_of, open_attachment
from support.sight import data_url, encoded, picture, png_declaring, video

SMOOTH = picture(7, 5).resize((96, 64), Image.Resampling.BICUBIC)
STORED_AS = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"]


def decoded(data, kind="image", detail=None):
    url = data if isinstance(data, str) else data_url(data, "application/octet-stream")
    media = Media(kind, url, detail, "sent.bin")
    attachment = open_attachment(media, b"", name_of(media, 1))
    pictures = [each for each, _ in attachment.pictures()]
    assert [(each.mode, each.size) for each in pictures] == [("RGB", size) for size in attachment.file.sizes]
    return pictures


def refusal(data, kind="image"):
    with pytest.raises(InvalidRequestError, match=rf"^Attachment 1 \({kind} 'sent.bin'\) ") as error:
        decoded(data, kind)
    return str(error.value)


def distance(image, other):
    return np.abs(np.asarray(image, float) - np.asarray(other.convert("RGB"), float)).mean()


def levels(pictures):
    return pytest.approx([np.asarray(each).mean() for each in pictures], abs=3)


def saved(image, format, **options):
    if format != "HEIF":
        return encoded(image, format, **options)
    stream = io.BytesIO()
    heif = pillow_heif.from_pillow(image)
    heif.save(stream, quality=90, **{name: exif.tobytes() for name, exif in options.items()})
    return stream.getvalue()


def greys(*values, size=(60, 80)):
    return [Image.new("RGB", size, (value,) * 3) for value in values]


def joined(pages, format, **options):
    return encoded(pages[0], format, save_all=True, append_images=pages[1:], **options)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_every_format(format):
    [found] = decoded(saved(SMOOTH, format))
    assert distance(found, SMOOTH) < (1e-9 if format in ("PNG", "BMP", "TIFF") else 8)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(("orientation", "stored"), list(enumerate(STORED_AS, 2)))
def test_a_photo_is_turned_upright(format, orientation, stored):
    exif = Image.Exif()
    exif[0x112] = orientation
    [found] = decoded(saved(SMOOTH.transpose(Image.Transpose[stored]), format, exif=exif))
    assert distance(found, SMOOTH) < 6


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_odd_metadata_do_not_spoil_a_picture(format):
    text_for_a_number = struct.pack("<H" + "HHI4s" * 2, 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72")
    odd = b"Exif\0\0II*\0\x08\0\0\0" + text_for_a_number + bytes(4)
    assert distance(decoded(encoded(SMOOTH.rotate(90, expand=True), format, exif=odd))[0], SMOOTH) < 6
    assert distance(decoded(encoded(SMOOTH, format, exif=b"Exif\0\0not a table"))[0], SMOOTH) < 6


def test_a_png_may_carry_an_editors_long_history():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert distance(decoded(encoded(SMOOTH, pnginfo=history))[0], SMOOTH) == 0


def test_a_deep_scan_whose_zero_is_white():
    data = encoded(Image.fromarray(np.full((9, 9), 55 * 257, "<u2")), "TIFF")
    assert levels(decoded(data.replace(*(struct.pack("<HHIH", 262, 3, 1, zero) for zero in (1, 0))))) == [200]


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "TIFF"), ("CMYK", "TIFF")])
def test_an_opened_picture_is_shown_as_its_file_is(mode, format):
    exif = Image.Exif()
    exif[0x112] = 6
    data = encoded(SMOOTH.convert(mode), format, exif=exif)
    part = minicpm_runtime.image(Image.open(io.BytesIO(data)))
    assert distance(decoded(part["image_url"]["url"])[0], decoded(data)[0]) == 0


def test_an_opened_animation_keeps_its_frames():
    part = minicpm_runtime.video(Image.open(io.BytesIO(joined(greys(20, 120, 220), "GIF"))))
    assert levels(decoded(part["video_url"]["url"], "video")) == [20, 120, 220]


@pytest.mark.parametrize(("mode", "format"), [("L", "JPEG"), ("1", "PNG"), ("P", "PNG"), ("CMYK", "JPEG")])
def test_colour_modes(mode, format):
    assert distance(decoded(encoded(SMOOTH.convert(mode), format))[0], SMOOTH.convert(mode)) < 3


@pytest.mark.parametrize(("format", "kind"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "<f4")])
def test_deep_greys_are_scaled_and_not_clipped(format, kind):
    grey = np.tile(np.arange(256), (4, 1))
    [found] = decoded(encoded(Image.fromarray((grey * 257).astype(kind)), format))
    assert np.array_equal(np.asarray(found)[..., 1], grey)


def test_transparency_is_laid_on_white_as_the_reference_does():
    from transformers.image_transforms import convert_to_rgb

    alpha = Image.linear_gradient("L").resize(SMOOTH.size)
    for image in Image.merge("RGBA", [*SMOOTH.split(), alpha]), Image.merge("LA", [SMOOTH.convert("L"), alpha]):
        assert distance(decoded(encoded(image))[0], convert_to_rgb(image)) == 0
    assert levels(decoded(encoded(Image.new("P", (8, 8)), "GIF", transparency=0))) == [255]


def test_base64_may_be_wrapped_unpadded_or_url_safe():
    header, payload = data_url(SMOOTH).split(",")
    untidy = payload[:76] + "\r\n" + payload[76:].rstrip("=").replace("+", "-").replace("/", "_")
    assert distance(decoded(f"{header},{untidy}")[0], SMOOTH) == 0


@pytest.mark.parametrize("format", ["PDF", "TIFF", "GIF", "WEBP", "PNG"])
def test_no_page_or_frame_is_dropped(format):
    assert levels(decoded(joined(greys(20, 120, 220), format), "document")) == [20, 120, 220]


def test_a_page_of_any_size_is_drawn_to_fit_its_slices():
    [page] = decoded(encoded(Image.new("RGB", (100, 140)), "PDF", resolution=0.6), "document")
    assert page.width * page.height == pytest.approx(9 * 448 * 448, rel=0.01)


def test_a_frame_list_keeps_its_order():
    frames = [data_url(frame).split(",")[1] for frame in greys(200, 10, 90)]
    assert levels(decoded("data:video/jpeg;base64," + ",".join(frames), "video")) == [200, 10, 90]
    assert "limit is 128" in refusal("data:video/jpeg;base64," + ",".join(frames * 43), "video")
    assert "number 2" in refusal(f"data:video/jpeg;base64,{frames[0]},AAAA", "video")


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("avi", "libx264"), ("mpegts", "libx264")],
)
def test_a_video_gives_a_frame_for_each_started_second(format, codec):
    data = video(range(10, 230, 10), fps=5, format=format, codec=codec, g="7")
    assert levels(decoded(data, "video")) == [10, 60, 110, 160, 210]


@pytest.mark.parametrize(("format", "codec"), [("avi", "mpeg4"), ("matroska", "libx264"), ("mp4", "libx264")])
def test_a_videos_tags_need_not_be_utf_8(format, codec):
    data = video([10, 60], fps=1, format=format, codec=codec)
    assert b"Lavf" in data
    assert levels(decoded(data.replace(b"Lavf", b"L\xe4\xfff"), "video")) == [10, 60]


def test_a_video_in_an_unknown_codec_is_refused_as_that():
    data = video([10, 60], format="avi", codec="mpeg4").replace(b"FMP4", b"QQQQ")
    with pytest.raises(InvalidRequestError, match="codec that cannot be decoded"):
        decoded(data, "video")


def test_a_long_video_gives_the_references_128_frames():
    shades = [20 + index * 37 % 200 for index in range(600)]
    picked = [int(tenth / 10 * 2) for tenth in np.linspace(0, 2999, 128, dtype=int)]
    assert levels(decoded(video(shades, fps=2, g="12", qp="1"), "video")) == [shades[index] for index in picked]


def test_a_recording_with_no_steady_rate_gives_what_was_on_screen():
    data = video([30, 90, 150, 210], 30, "matroska", times_ms=[0, 100, 2500, 3200])
    assert levels(decoded(data, "video")) == [30, 90, 90, 150]


@pytest.mark.parametrize(
    ("a", "b", "c", "d", "shown"),
    [
        (0, 1, -1, 0, "ROTATE_270"),
        (-1, 0, 0, -1, "ROTATE_180"),
        (-1, 0, 0, 1, "FLIP_LEFT_RIGHT"),
        (1, 0, 0, -1, "FLIP_TOP_BOTTOM"),
        (0, 1, 1, 0, "TRANSPOSE"),
    ],
)
def test_a_phones_video_is_turned_upright(a, b, c, d, shown):
    data = bytearray(video([SMOOTH] * 6, size=SMOOTH.size))
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16)
    first, last = decoded(bytes(data), "video")
    assert max(distance(frame, SMOOTH.transpose(Image.Transpose[shown])) for frame in (first, last)) < 8


@pytest.mark.parametrize("side", [9000, 50_000])
def test_a_huge_image_is_refused_from_its_header(side):
    assert "80,000,000 pixels" in refusal(png_declaring(side, side))


def test_broken_files_are_refused():
    for format in "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "PDF":
        data = saved(picture(96, 64), format)
        assert "damaged" in refusal(data[: len(data) // 2])
    assert "not a PNG" in refusal(b"%!PS-Adobe-3.0 EPSF-3.0\n")
    assert "not a PNG" in refusal(b"")
    for format in "mp4", "matroska":
        data = video([20 + index * 37 % 200 for index in range(200)], format=format)
        refusal(data[: len(data) * 2 // 3], "video")
    assert "cannot be heard" in refusal(b"RIFF", "audio")


def test_a_pdf_cut_in_its_added_pages_is_refused(tmp_path):
    path = tmp_path / "scan.pdf"
    for index, page in enumerate(greys(20, 120)):
        page.save(path, append=bool(index))
    data = path.read_bytes()
    assert levels(decoded(data + bytes(2000), "document")) == [20, 120]
    assert "cut short" in refusal(data[: data.rindex(b"JFIF")], "document")


def test_a_gif_cut_between_frames_is_refused():
    data = joined(greys(20, 120, 220), "GIF", duration=100)
    assert "cut short" in refusal(data[: data.rindex(b"\x21\xf9\x04")])
    assert levels(decoded(data + b"\r\n")) == [20, 120, 220]


@pytest.mark.parametrize(("format", "codec"), [("asf", "wmv2"), ("webm", "libvpx"), ("avi", "mpeg4"), ("flv", "flv")])
def test_a_video_that_lacks_its_end_is_refused(format, codec):
    data = video([20 + index * 37 % 200 for index in range(60)], format=format, codec=codec)
    assert len(decoded(data, "video")) == 12
    for eighths in range(1, 8):
        refusal(data[: len(data) * eighths // 8], "video")


def test_long_and_encrypted_files_are_refused():
    assert "101 pages" in refusal(joined(greys(*range(101), size=(8, 8)), "PDF"), "document")
    assert "limit is 3,600" in refusal(video([0, 99], 1, "matroska", times_ms=[0, 4_000_000]), "video")
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >> /Root" % (b"ab" * 32, b"cd" * 32)
    assert "encrypted" in refusal(encoded(SMOOTH, "PDF").replace(b"/Root", lock), "document")


def test_no_address_or_local_file_is_ever_fetched(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(SMOOTH))
    (tmp_path / "a.ts").write_bytes(video([50] * 5, format="mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as mock:
        address = f"http://127.0.0.1:{mock.getsockname()[1]}"
        for url in f"{address}/a.png", (tmp_path / "a.png").as_uri(), str(tmp_path / "a.png"):
            assert "none is ever fetched" in refusal(url)
        for target in f"{address}/a.ts", tmp_path / "a.ts":
            refusal(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n".encode(), "video")
            refusal(f"ffconcat version 1.0\nfile '{target}'\n".encode(), "video")
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_a_digest_tells_content_and_detail_apart():
    url = data_url(SMOOTH)
    others = [Media("image", url), Media("image", url, "low"), Media("image", data_url(picture(96, 64)))]
    digests = list(map(digest_of, others))
    assert len(set(digests)) == 3 and digest_of(Media("image", url, filename="a.png")) == digests[0]
