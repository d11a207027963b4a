"""pydantic-ai on each protocol. test_real_clients.py runs it, and reads the line of JSON that it prints."""

import json
import os

from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent, NativeOutput


class City(BaseModel):
    city: str = Field(description="The capital's name")


def look_up(owner: str) -> str:
    """Finds the city in which someone lives."""
    looked_up.append(owner)
    return "Paris"


question, results, looked_up = os.environ["QUESTION"], [], []
for provider in "openai-chat", "openai-responses", "anthropic":
    model = f"{provider}:{os.environ['MODEL']}"
    settings = {"temperature": 0, "max_tokens": 48}
    agent = Agent(model, model_settings=settings)
    note = BinaryContent(b"The capital of France is Paris.", media_type="text/plain")
    results.append(agent.run_sync([note, question]).output)
    results.append(agent.run_stream_sync(question).get_output())
    results.append(Agent(model, output_type=City, model_settings=settings).run_sync(question).output.city)
    if provider != "anthropic":  # for which it allows native output only on the models that it knows
        results.append(
            Agent(model, output_type=NativeOutput(City), model_settings=settings).run_sync(question).output.city
        )
    if os.environ["CALLS_TOOLS"]:
        results.append(Agent(model, tools=[look_up]).run_sync(question).output)
print(json.dumps({"answers": results, "looked_up": looked_up}))
