// Calls to the daemon. The key lives in this tab's storage, and travels in a header alone.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value.trim()),
  forget: () => sessionStorage.removeItem("key"),
};

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  if (!/^[!-~]+$/.test(key.get() ?? "")) throw new ApiError("That is not a key.", 401);
  const headers = { ...options.headers, "x-minicpm-key": key.get(), "content-type": "application/json" };
  const reply = await fetch(path, { ...options, headers, cache: "no-store" });
  if (!reply.ok) throw new ApiError((await reply.json()).error.message, reply.status);
  return reply;
}

export const get = async (path) => (await call(path)).json();

// Yields each chunk of a Chat Completions stream, and the routing rationale as { rationale }.
// The daemon refuses the request if its route is looser than `historyPolicy`.
export async function* chat(body, historyPolicy, signal) {
  const RATIONALE = "x-model-router-rationale";
  const request = { ...body, stream: true, stream_options: { include_usage: true } };
  const headers = { "x-minicpm-history-policy": historyPolicy };
  const reply = await call("/v1/chat/completions", { method: "POST", headers, body: JSON.stringify(request), signal });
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
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The reply was cut short.");
}
