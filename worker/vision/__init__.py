"""Images, documents and video: from a request's bytes to the embeddings in its prompt."""
