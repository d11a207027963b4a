"""The page at /ui, in headless Chromium where there is one. Screenshots land in the test's temporary folder."""

import shutil

import msgspec
import pytest

from minicpm_runtime.core.engine_options import AdapterInfo, MemoryStats
from minicpm_runtime.core.events import Failed, Finished, ReasoningDelta, TextDelta, Timings, Usage
from minicpm_runtime.core.wire import ProcessStatus
from minicpm_runtime.gateway.config.file import parse_config
from support.gateway import CHAT, KEY, running_gateway
from support.policy import ALLOWED, LOCAL_ONLY, PlayedWorker, body_of, for_ever, policy_config, rated, said
from support.upstreams import MockUpstream

MARKUP = '<img src=x onerror="document.title=1">'
CARD = AdapterInfo("A graphics card", "Vulkan", "DiscreteGPU", False, 8 << 30)
WORKERS = [
    ProcessStatus("text", "local", "ready", adapter=CARD, memory=MemoryStats(2 << 30, 0, 5 << 30), context_window=8192),
    ProcessStatus("vision", "eyes", "unloaded", last_error=MARKUP),
]
DROP_AN_IMAGE = """async () => {
    const canvas = new OffscreenCanvas(240, 120), pen = canvas.getContext("2d");
    pen.fillStyle = "teal";
    pen.fillRect(0, 0, 240, 120);
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([await canvas.convertToBlob()], "teal.png", { type: "image/png" }));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def ending(speed):
    return Finished("stop", Usage(900, 0, 40), timings=Timings(0, 9000 / speed, 100, speed))


@pytest.fixture
async def gateway():
    local = PlayedWorker()
    async with (
        MockUpstream([["from the cloud"]]) as cloud,
        running_gateway(policy_config(cloud.url), local, {"eyes": PlayedWorker()}) as gateway,
    ):
        gateway.cloud_url = cloud.url
        gateway.local, gateway.workers.status = local, lambda: msgspec.to_builtins(WORKERS)
        for route, simple, speed in [(ALLOWED, True, 310), (LOCAL_ONLY, False, 1), (ALLOWED, False, 1)]:
            local.rating, local.answer = rated(simple), said("Done", end=ending(speed))
            await gateway.post(CHAT, body_of(CHAT, route, f"CANARY-P {simple}"))
        yield gateway


async def test_the_files_are_open_and_the_data_is_not(gateway):
    keyless = {"x-minicpm-key": None}
    page = await gateway.send("GET", "/ui", keyless)
    assert page.status == 200 and "default-src 'self'; img-src 'self' data:" in page.headers["content-security-policy"]
    for path in ("/v1/activity", f"/v1/activity?key={KEY}", "/ui/__init__.py"):
        assert (await gateway.send("GET", path, keyless | {"cookie": f"key={KEY}"})).status == 401
    for foreign in ({"host": "other.test"}, {"origin": "http://other.test"}):
        assert (await gateway.send("GET", "/ui", foreign)).status == 403


async def test_activity_says_what_left_the_machine_and_holds_no_content(gateway):
    reply = await gateway.send("GET", "/v1/activity")
    seen = [(each["sent_to"], each["outcome"]) for each in reply.json["requests"]]
    assert seen == [([], "ok"), ([], "policy_denied"), (["strong"], "ok")]
    assert "CANARY-P" not in reply.text


@pytest.fixture
async def page():
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not on PATH")
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield await browser.new_page(viewport={"width": 1360, "height": 840})
        await browser.close()


@pytest.mark.slow
async def test_the_page_unlocks_chats_and_monitors(gateway, page, tmp_path):
    async def ask(words, answer):
        gateway.local.answer = answer
        await page.fill("#prompt", words)
        await page.press("#prompt", "Enter")

    faults, fetched = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))
    await page.goto(f"{gateway.url}/ui?key={KEY}")
    await page.fill("#key", "wrong")
    await page.press("#key", "Enter")
    await page.get_by_text("refused that key").wait_for()
    await page.screenshot(path=tmp_path / "locked.png")
    await page.goto(f"{gateway.url}/ui#key={KEY}")
    await page.get_by_text("1 of 3 reached the cloud").wait_for()
    assert KEY not in page.url and not await page.context.cookies()

    await page.select_option("#route", "local")
    code = "Sort by **start**, then fold with `max`:\n```python\nmerged[-1][1] = max(merged[-1][1], end)\n```\n"
    await ask(MARKUP, [[ReasoningDelta(f"Hm, {MARKUP}")], [TextDelta(code)], [TextDelta(MARKUP)], [ending(420)]])
    await page.locator(".byline", has_text="420 tok/s").wait_for()
    for place in (".user", ".reasoning", ".assistant .body", "#workers"):
        assert MARKUP in await page.inner_text(place)
    assert await page.locator("main img").count() == 0

    await page.evaluate(DROP_AN_IMAGE)
    await page.locator("#attachments img").wait_for()
    await ask("Which colour?", said("It is teal.", end=ending(380)))
    await page.locator("#speed strong", has_text="380 tok/s").wait_for()
    *history, question = gateway.local.last("answer").messages
    assert len(history) == 2 and question.parts[0].url.startswith("data:image/png;base64,")
    await page.screenshot(path=tmp_path / "light.png")

    await ask("Go on", said("The fix is", end=Failed(503, "device_lost", "the device was lost")))
    await page.locator(".assistant .error", has_text="the device was lost").wait_for()
    await ask("Again", [[TextDelta("Well")], for_ever])
    await page.get_by_text("Well", exact=True).wait_for()
    await page.click("#send")
    await page.locator("#requests li", has_text="cancelled").wait_for()
    await page.emulate_media(color_scheme="dark")
    await page.screenshot(path=tmp_path / "dark.png")
    await page.check("#cloud-only")
    assert await page.locator("#requests strong").all_inner_texts() == ["strong"]
    await page.set_viewport_size({"width": 390, "height": 760})
    await page.screenshot(path=tmp_path / "phone.png", full_page=True)
    assert await page.evaluate("() => document.documentElement.scrollWidth") == 390
    assert not faults and all(url.startswith((gateway.url, "data:")) for url in fetched)


@pytest.mark.slow
async def test_a_chat_never_follows_its_user_or_a_reload_to_a_looser_route(gateway, page, tmp_path):
    async def ask(words):
        answered = await page.locator(".assistant").count()
        await page.fill("#prompt", words)
        await page.press("#prompt", "Enter")
        await page.locator(".assistant:not(.waiting)").nth(answered).wait_for()
        return [message.parts[0].text for message in gateway.local.last("answer").messages if message.role == "user"]

    gateway.local.rating, gateway.local.answer = rated(True), said("Noted")
    await page.goto(f"{gateway.url}/ui#key={KEY}")
    await page.get_by_text("local_only: nothing leaves this machine").wait_for()
    assert await ask("My PIN is 4821") == ["My PIN is 4821"]
    await page.select_option("#route", ALLOWED)
    assert "unmasked" in await page.inner_text("#policy")
    assert await ask("Hello") == ["Hello"]
    await page.select_option("#route", LOCAL_ONLY)
    assert await ask("My PIN is 7733") == ["Hello", "My PIN is 7733"]
    renamed = policy_config(gateway.cloud_url).replace(f'id = "{LOCAL_ONLY}"', 'id = "renamed"')
    gateway.gateway.reload(parse_config(f'[runtime]\ndefault_route = "{ALLOWED}"\n{renamed}'))
    await page.locator(".divider").nth(1).wait_for()
    assert await ask("Again") == ["Again"]
    await page.screenshot(path=tmp_path / "routes.png")
