"""LlamaIndex's OpenAILike, which by default calls /v1/completions, and then as a chat model."""

import asyncio
import json
import os

from llama_index.core import Document, SummaryIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.llms.openai_like import OpenAILike


def look_up(owner: str) -> str:
    """Finds the city in which someone lives."""
    looked_up.append(owner)
    return "Paris"


async def run_agent(model):
    return str(await FunctionAgent(tools=[look_up], llm=model).run(question))


question, results, looked_up = os.environ["QUESTION"], [], []
settings = {"model": os.environ["MODEL"], "api_base": os.environ["OPENAI_BASE_URL"]}
chat_model = OpenAILike(**settings, is_chat_model=True, is_function_calling_model=True)
index = SummaryIndex.from_documents([Document(text="The capital of France is Paris.")])
for model in OpenAILike(**settings), chat_model:
    results.append(model.chat([ChatMessage(content=question)]).message.content)
    results.append("".join(chunk.delta for chunk in model.stream_chat([ChatMessage(content=question)])))
    results.append(str(index.as_query_engine(llm=model).query(question)))
if os.environ["CALLS_TOOLS"]:
    results.append(asyncio.run(run_agent(chat_model)))
print(json.dumps({"answers": results, "looked_up": looked_up}))
