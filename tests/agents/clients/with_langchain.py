"""LangChain's chat models on each protocol, and its completion model."""

import json
import os

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    city: str = Field(description="The capital's name")


def look_up(owner: str) -> str:
    """Finds the city in which someone lives."""
    looked_up.append(owner)
    return "Paris"


question, results, looked_up = os.environ["QUESTION"], [], []
settings = {"model": os.environ["MODEL"], "temperature": 0, "max_tokens": 48}
for model in ChatOpenAI(**settings), ChatOpenAI(**settings, use_responses_api=True), ChatAnthropic(**settings):
    results.append(model.invoke(question).text)
    results.append("".join(chunk.text for chunk in model.stream(question)))
    results.append(model.with_structured_output(City).invoke(question).city)
    if os.environ["CALLS_TOOLS"]:
        results.append(create_agent(model, [look_up]).invoke({"messages": [question]})["messages"][-1].text)
completions, prompt = OpenAI(**settings), f"Question: {question}\nAnswer:"
results += [*completions.batch([prompt, prompt]), "".join(completions.stream(prompt))]
print(json.dumps({"answers": results, "looked_up": looked_up}))
