"""Media through the real daemon in all three protocols, and through the library."""

import socket

import anthropic
import openai
import pytest

from minicpm_runtime import MiniCPM5ForCausalLM, image, run_agent, video
from minicpm_runtime.core.errors import InvalidRequestError
from support import sight
from support.daemon import Installation
from support.sight import data_url, encoded, picture

CAT, DOG = data_url(picture(1, 1)), data_url(picture(1, 1, seed=1))


@pytest.fixture(scope="module")
def daemon(pair, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("daemon")).with_model()
    approval = installation.run("approve", pair[0], "--name", "eyes", "--mmproj", pair[1])
    assert approval.returncode == 0, approval.stderr
    with installation.start("--vision-model", "eyes") as daemon:
        yield daemon


def chat(daemon, *parts, **fields):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
    return daemon.ask(8, "minicpm", messages, temperature=0, **fields)


def shown(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_the_reply_depends_on_the_picture_and_on_nothing_else(daemon):
    cat, dog, again = (chat(daemon, shown(url), logprobs=True) for url in (CAT, DOG, CAT))
    cat, dog, again = ([token.logprob for token in reply.choices[0].logprobs.content] for reply in (cat, dog, again))
    assert cat == pytest.approx(again, abs=1e-3) and cat != pytest.approx(dog, abs=1e-3)


def test_an_image_in_a_tool_result_reaches_the_vision_model_in_every_protocol(daemon):
    claude = anthropic.Anthropic(base_url=daemon.url, api_key=daemon.key, max_retries=0)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": CAT.partition(",")[2]}}
    question = {"role": "user", "content": "Look"}
    messages = [
        question,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [block]}]},
    ]
    reply = claude.messages.with_raw_response.create(model="minicpm", messages=messages, max_tokens=1)
    assert reply.headers["x-model-router-selected-model"] == "eyes"
    tokens = claude.messages.count_tokens(model="minicpm", messages=messages).input_tokens
    usage = reply.parse().usage
    assert usage.input_tokens + usage.cache_read_input_tokens == tokens > 64

    call = {"name": "look", "arguments": "{}"}
    messages = [
        question,
        {"role": "assistant", "tool_calls": [{"id": "t1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "t1", "content": [shown(CAT)]},
    ]
    usage = daemon.ask(1, "minicpm", messages).usage
    assert usage.prompt_tokens == tokens and usage.prompt_tokens_details.cached_tokens > tokens - 40
    items = [
        question,
        {"type": "function_call", "call_id": "t1", **call},
        {"type": "function_call_output", "call_id": "t1", "output": [{"type": "input_image", "image_url": CAT}]},
    ]
    assert (
        daemon.client.responses.create(model="minicpm", input=items, max_output_tokens=16).usage.input_tokens == tokens
    )


def test_a_pdf_and_a_video(daemon):
    pdf = {"type": "file", "file": {"file_data": data_url(encoded(picture(20, 20), "PDF"), "application/pdf")}}
    assert chat(daemon, pdf, video(sight.video([50] * 3))).usage.prompt_tokens > 64 + 63


def test_bad_media_get_a_400_and_the_next_request_works(daemon, tmp_path):
    (tmp_path / "cat.png").write_bytes(encoded(picture(1, 1)))
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for url, words in [
            (f"http://127.0.0.1:{mock.getsockname()[1]}/cat.png", "fetched"),
            ((tmp_path / "cat.png").as_uri(), "fetched"),
            (data_url(sight.png_declaring(50_000, 50_000)), "80,000,000 pixels"),
            (data_url(picture(5000, 1)), "times the other"),
        ]:
            for stream in False, True:
                with pytest.raises(openai.BadRequestError, match=words):
                    chat(daemon, shown(url), stream=stream)
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
    assert chat(daemon, shown(CAT)).usage.completion_tokens == 8


def test_the_library_takes_the_pair_of_files(pair, tmp_path):
    def screenshot():
        """Takes a screenshot."""
        return picture(1, 1)

    picture(1, 1).save(tmp_path / "cat.png")
    with MiniCPM5ForCausalLM.from_pretrained(pair[0], mmproj=pair[1]) as model:
        session = model.create_session()

        def count(part):
            return session.count_tokens([{"role": "user", "content": [part]}])

        forms = tmp_path / "cat.png", encoded(picture(1, 1)), picture(1, 1), picture(1, 1).convert("CMYK")
        [tokens] = {count(image(form)) for form in forms}
        assert count(image(forms[0], detail="original")) == tokens + 192
        assert count(video(forms)) == tokens - 3 + 3 * 66

        look = {"name": "screenshot", "parameters": {"type": "object", "additionalProperties": False}}
        tool = look | {"execute": lambda arguments: screenshot()}
        options = {"tools": [tool], "tool_choice": "screenshot", "max_rounds": 1}
        run = run_agent(session, [{"role": "user", "content": "Look"}], **options).result()
        assert run.messages[-1]["content"] == [image(picture(1, 1))]
        history = [{"role": "user", "content": "Look"}, *run.messages]
        assert session.generate(history, max_new_tokens=1).result().usage.prompt_tokens > tokens

    with MiniCPM5ForCausalLM.from_pretrained(pair[0]) as blind, pytest.raises(InvalidRequestError, match="vision"):
        blind.create_session().generate(history).result()


def test_availability_counts_the_projector(pair, tmp_path, monkeypatch):
    check = MiniCPM5ForCausalLM.check_availability
    enough = next(size for size in range(1, 999) if check(pair[0], gpu_memory_mb=size))
    installation = Installation(tmp_path)
    assert installation.run("approve", pair[0], "--name", "eyes", "--mmproj", pair[1]).returncode == 0
    monkeypatch.setenv("MINICPM_RUNTIME_HOME", str(installation.home))
    for name, options in (pair[0], {"mmproj": pair[1]}), ("eyes", {}):
        assert check(name, **options)
        assert "MB" in check(name, gpu_memory_mb=enough, **options).reason
    assert not check(pair[0], mmproj=tmp_path / "missing.gguf")
