"""Indexes a folder and answers a question from it: `document_search.py FRAMEWORK URL KEY FOLDER QUESTION`."""

import json
import sys
from pathlib import Path

framework, url, key, folder, question = sys.argv[1:]
CHAT, EMBEDDINGS = "smol", "all-minilm-l6-v2"


def refuse_other_hosts(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0] if event == "socket.connect" else None
    if host not in (None, "127.0.0.1"):
        sys.exit(f"{framework} tried to reach {host}")


def langchain():
    from langchain_core.documents import Document
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(model=EMBEDDINGS, base_url=url, api_key=key, check_embedding_ctx_length=False)
    documents = [Document(path.read_text(), metadata={"file": path.name}) for path in Path(folder).iterdir()]
    [found] = InMemoryVectorStore.from_documents(documents, embeddings).similarity_search(question, k=1)
    model = ChatOpenAI(model=CHAT, base_url=url, api_key=key, temperature=0, max_tokens=24)
    return found.metadata["file"], model.invoke(f"{found.page_content}\n\n{question}").content


def llamaindex():
    from llama_index.core import SimpleDirectoryReader, VectorStoreIndex
    from llama_index.embeddings.openai import OpenAIEmbedding
    from llama_index.llms.openai_like import OpenAILike

    embeddings = OpenAIEmbedding(model_name=EMBEDDINGS, api_base=url, api_key=key)
    index = VectorStoreIndex.from_documents(SimpleDirectoryReader(folder).load_data(), embed_model=embeddings)
    model = OpenAILike(
        model=CHAT, api_base=url, api_key=key, is_chat_model=True, temperature=0, max_tokens=24, timeout=600
    )
    answer = index.as_query_engine(llm=model, similarity_top_k=1).query(question)
    return answer.source_nodes[0].metadata["file_name"], str(answer)


sys.addaudithook(refuse_other_hosts)
print(json.dumps({"langchain": langchain, "llamaindex": llamaindex}[framework]()))
