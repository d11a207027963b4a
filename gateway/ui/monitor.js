import { byId, bytes, count, duration, element, facts } from "./dom.js";
import { plot } from "./plot.js";

const PLOTTED_REQUESTS = 60;
const PLOTTED_SAMPLES = 120;
const TONES = { ready: "good", loading: "busy", restarting: "busy", unloading: "busy", crash_loop: "bad" };
const memory = [];
const drawn = new Map();
let recent = [];

export function showHealth(text, tone) {
  Object.assign(byId("health"), { textContent: text, className: `pill ${tone}` });
}

export function showState({ ready, workers }, requests) {
  recent = requests;
  showHealth(ready ? "serving" : "not ready", ready ? "good" : "busy");
  fill("workers", workers, workerCard);
  showRequests();
  const timings = requests.flatMap((request) => request.timings ?? []).slice(-PLOTTED_REQUESTS);
  const speeds = timings.map((each) => each.tokens_per_second).filter(Boolean);
  plot(byId("speed"), speeds, (speed) => `${count(speed)} tok/s`, `last ${speeds.length}`);
  plot(byId("latency"), timings.map((each) => each.ttft_ms), duration, `last ${timings.length}`);
  if (workers.length) memory.push(workers.reduce((sum, worker) => sum + (worker.memory?.held_bytes ?? 0), 0));
  memory.splice(0, memory.length - PLOTTED_SAMPLES);
  plot(byId("memory"), memory, bytes, `${memory.length} s`);
}

// Redraws only on a change, so that text can be selected.
function fill(id, items, draw) {
  const state = JSON.stringify(items);
  if (drawn.get(id) !== state) byId(id).replaceChildren(...items.map(draw));
  drawn.set(id, state);
}

function workerCard({ role, model, state, stage, loaded_percent, adapter, memory, context_window, last_error, restarts }) {
  const filled = stage ? loaded_percent / 100 : memory ? memory.held_bytes / memory.budget_bytes : 0;
  const place = adapter && facts(adapter.name, adapter.backend, adapter.software && "software");
  const figures = facts(
    stage && `${stage} ${loaded_percent}%`,
    memory && `${bytes(memory.held_bytes)} of ${bytes(memory.budget_bytes)}`,
    memory && `${count(context_window)}-token window`,
    restarts && `restarts: ${restarts}`,
  );
  return element(
    "article",
    "card worker",
    element("div", "row", element("h2", "", model), element("span", `pill ${TONES[state] ?? ""}`, state.replace("_", " "))),
    element("p", "muted", facts(role, state === "unloaded" ? "loads when an image needs it" : place)),
    Object.assign(element("progress", ""), { value: filled, ariaLabel: stage ?? "Memory in use" }),
    element("p", "muted", figures || "No memory in use"),
    last_error && element("p", state === "ready" ? "muted" : "error", `Last failure: ${last_error}`),
  );
}

function showRequests() {
  const cloud = recent.filter((request) => request.sent_to.length);
  byId("tally").textContent = recent.length ? `${cloud.length} of ${recent.length} reached the cloud` : "";
  fill("requests", (byId("cloud-only").checked ? cloud : recent).toReversed(), requestRow);
}

function requestRow({ started_at, duration_ms, route, policy, model, rationale, sent_to, outcome, usage }) {
  const others = sent_to.filter((name) => name !== model);
  const tokens = usage && `${count(usage.prompt_tokens)} in, ${count(usage.completion_tokens)} out`;
  return element(
    "li",
    "",
    element("span", `pill ${sent_to.length ? "cloud" : "good"}`, sent_to.length ? "cloud" : "local"),
    element(
      "div",
      "",
      element("strong", "", model),
      outcome !== "ok" && element("span", ["pending", "cancelled"].includes(outcome) ? "muted" : "failed", ` ${outcome}`),
      element("p", "", facts(rationale, others.length && `also sent to ${others.join(", ")}`)),
      element("p", "muted", facts(route, policy, tokens, duration_ms !== null && duration(duration_ms))),
    ),
    element("time", "muted", new Date(1000 * started_at).toLocaleTimeString()),
  );
}

byId("cloud-only").addEventListener("change", showRequests);
