"""Agent runs on SmolLM2's published weights. The tool's figure is one that no model could guess."""

import pytest

from minicpm_runtime import Agent, MiniCPM5ForCausalLM


def ask_for_the_weather(path, **options):
    asked = []

    def get_weather(city: str) -> str:
        """Current weather for a city."""
        asked.append(city)
        return f"It is 23 degrees and snowing in {city}."

    with MiniCPM5ForCausalLM.from_pretrained(path) as model:
        agent = Agent(model, tools=[get_weather], max_new_tokens=48, **options)
        result = agent.run("What is the weather in Paris?").result()
    assert (asked, result.finish_reason, result.rounds) == (["Paris"], "stop", 2)
    assert "23 degrees" in result.content and result.usage.cached_tokens > 0


def test_the_small_model_fills_in_a_required_call_and_uses_its_result(smollm2_135m):
    ask_for_the_weather(smollm2_135m, tool_choice="get_weather")


@pytest.mark.slow
def test_the_large_model_chooses_to_call_and_answers_from_the_result(smollm2_1_7b):
    ask_for_the_weather(smollm2_1_7b)
