import { chat } from "./api.js";
import { byId, count, duration, element, facts, say } from "./dom.js";

const MAX_IMAGE_BYTES = 20 << 20; // in base64 it must still fit the daemon's 32 MiB
const POLICIES = ["cloud_allowed", "cloud_redacted", "local_only"]; // loosest first
const [log, prompt, route, welcome] = ["messages", "prompt", "route", "welcome"].map(byId);
let routes = [];
let history = [];
let historyPolicy = POLICIES[0]; // the strictest that this chat has been under
let images = [];
let turn = null; // aborts the reply under way

const chosenRoute = () => routes.find(({ id }) => id === route.value);

export function offerRoutes({ data, default_model }) {
  const offered = data.map(({ id, policy, description }) => ({ id, policy, description }));
  if (JSON.stringify(offered) === JSON.stringify(routes)) return;
  routes = offered;
  const chosen = chosenRoute()?.id ?? default_model;
  route.replaceChildren(...routes.map(({ id }) => new Option(id, id, false, id === chosen)));
  showRoute();
}

// Says where the chosen route may send a prompt. If it is looser than the chat so far, a new chat starts.
function showRoute() {
  const chosen = chosenRoute();
  say(byId("policy"), chosen ? `${chosen.policy}: ${chosen.description}` : "This key opens no route.");
  if (!chosen || POLICIES.indexOf(chosen.policy) >= POLICIES.indexOf(historyPolicy)) return;
  const notice = `New chat. The one above was held under ${historyPolicy}, and none of it is sent to ${chosen.id}.`;
  forgetHistory();
  log.append(element("p", "muted divider", notice));
  log.scrollTop = log.scrollHeight;
}

function forgetHistory() {
  history = [];
  historyPolicy = POLICIES[0];
}

// Code blocks, code spans and bold, built from text nodes. Links and images stay as they were written.
function formatted(text) {
  return text.split(/^```.*\n?/m).flatMap((block, index) => {
    if (index % 2) return element("pre", "", block);
    return block.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((span, place) => {
      if (place % 2 === 0) return span;
      return span[0] === "`" ? element("code", "", span.slice(1, -1)) : element("strong", "", span.slice(2, -2));
    });
  });
}

const picture = (src) => Object.assign(new Image(), { src, alt: "Attached image" });

class Reply {
  text = "";
  reasoning = "";
  thoughts = element("div", "");
  fold = element("details", "reasoning", element("summary", "", "Reasoning"), this.thoughts);
  body = element("div", "body");
  footer = element("div", "byline");
  node = element("article", "assistant waiting", this.fold, this.body, this.footer);

  constructor() {
    Object.assign(this.fold, { open: true, hidden: true });
  }

  take({ rationale, model, choices, usage, runtime_timings }) {
    const delta = choices?.[0]?.delta ?? {};
    this.reasoning += delta.reasoning_content ?? "";
    this.text += delta.content ?? "";
    this.cutShort ||= choices?.[0]?.finish_reason === "length";
    this.rationale = rationale ?? this.rationale;
    this.model = model ?? this.model;
    this.usage = usage ?? this.usage;
    this.timings = runtime_timings ?? this.timings;
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
    const { usage, timings } = this;
    this.frame = 0;
    this.fold.hidden = !this.reasoning;
    this.thoughts.textContent = this.reasoning.trim();
    this.body.replaceChildren(...formatted(this.text));
    this.footer.textContent = facts(
      this.model,
      this.rationale !== "pending" && this.rationale,
      usage && `${count(usage.completion_tokens)} tokens`,
      timings?.tokens_per_second && `${count(timings.tokens_per_second)} tok/s`,
      timings && `first in ${duration(timings.ttft_ms)}`,
      this.cutShort && "cut short",
    );
    if (following) log.scrollTop = log.scrollHeight;
  }
}

async function send() {
  const [text, attached, conversation] = [prompt.value.trim(), images, history];
  if ((!text && !attached.length) || !chosenRoute()) return;
  historyPolicy = chosenRoute().policy;
  const parts = attached.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const reply = new Reply();
  welcome.remove();
  log.append(element("article", "user", ...attached.map(picture), element("div", "body", text)), reply.node);
  log.scrollTop = log.scrollHeight;
  prompt.value = "";
  showAttachments([]);
  turn = new AbortController();
  byId("send").textContent = "Stop";
  try {
    const body = { model: route.value, messages: [...conversation, question] };
    if (!byId("thinking").checked) body.chat_template_kwargs = { enable_thinking: false };
    for await (const chunk of chat(body, historyPolicy, turn.signal)) reply.take(chunk);
  } catch (error) {
    reply.node.append(turn.signal.aborted ? element("p", "muted", "Stopped") : element("p", "error", error.message));
  }
  // A question that got no answer is left out, or one refused image would make every later turn fail.
  if (reply.text) conversation.push(question, { role: "assistant", content: reply.text });
  reply.draw();
  reply.node.classList.remove("waiting");
  byId("send").textContent = "Send";
  turn = null;
}

function showAttachments(urls) {
  images = urls;
  const thumbnails = urls.map((url, index) => {
    const button = Object.assign(element("button", "", picture(url)), { type: "button", title: "Remove" });
    button.addEventListener("click", () => showAttachments(images.toSpliced(index, 1)));
    return button;
  });
  byId("attachments").replaceChildren(...thumbnails);
}

function attach(files) {
  say(byId("notice"), "");
  for (const file of files) {
    if (!file.type.startsWith("image/") || file.size > MAX_IMAGE_BYTES) {
      say(byId("notice"), `${file.name} was not attached: choose an image of up to ${MAX_IMAGE_BYTES >> 20} MiB.`);
      continue;
    }
    const reader = new FileReader();
    reader.addEventListener("load", () => showAttachments([...images, reader.result]));
    reader.readAsDataURL(file);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  turn ? turn.abort() : send();
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!turn) send();
});
byId("clear").addEventListener("click", () => {
  turn?.abort();
  forgetHistory();
  log.replaceChildren(welcome);
  prompt.focus();
});
route.addEventListener("change", showRoute);
byId("attach").addEventListener("click", () => byId("picker").click());
byId("picker").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
prompt.addEventListener("paste", (event) => attach(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("chat").classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
