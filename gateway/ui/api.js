// Calls to the daemon. The key lives in this tab's storage, and travels in a header alone.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value.trim()),
  forget: () => sessionStorage.removeItem("key"),
};

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  if (!/^[!-~]+$/.test(key.get() ?? "")) throw new Refusal("That is not a key.", 401);
  const headers = { "x-minicpm-key": key.get(), "content-type": "application/json" };
  const reply = await fetch(path, { ...options, headers, cache: "no-store" });
  if (!reply.ok) throw new Refusal((await reply.json()).error.message, reply.status);
  return reply;
}

export const get = async (path) => (await call(path)).json();

// Yields each chunk of a Chat Completions stream, and the routing rationale as { rationale }.
export async function* chat(body, signal) {
  const RATIONALE = "x-model-router-rationale";
  const request = { ...body, stream: true, stream_options: { include_usage: true } };
  const reply = await call("/v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  yield { rationale: reply.headers.get(RATIONALE) };
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split(/\r?\n/);
    unread = lines.pop();
    for (const line of lines) {
      // A decision that comes after the first heartbeat arrives as a comment.
      if (line.startsWith(`: ${RATIONALE}: `)) yield { rationale: line.slice(RATIONALE.length + 4) };
      if (!line.startsWith("data:")) continue;
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
  throw new Refusal("The reply was cut short.");
}
