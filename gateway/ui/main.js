import { get, key } from "./api.js";
import { offerRoutes } from "./chat.js";
import { byId, say } from "./dom.js";
import { showHealth, showState } from "./monitor.js";

const POLL_MS = 1000;
let timer;

function askForKey(refusal = "") {
  byId("gate").hidden = false;
  byId("console").hidden = byId("lock").hidden = true;
  showHealth("locked", "");
  say(byId("refusal"), refusal);
  byId("key").focus();
}

async function poll() {
  try {
    const [status, activity, models] = await Promise.all(["/v1/status", "/v1/activity", "/v1/models"].map(get));
    const opening = byId("console").hidden;
    byId("gate").hidden = true;
    byId("console").hidden = byId("lock").hidden = false;
    if (opening) byId("prompt").focus();
    offerRoutes(models);
    showState(status, activity.requests);
  } catch (error) {
    if (error.status === 401) {
      key.forget();
      return askForKey("The daemon refused that key.");
    }
    showHealth("unreachable", "bad");
  }
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
}

function open() {
  // Not URLSearchParams, which would read a plus sign in the key as a space.
  const offered = location.hash.match(/^#key=(.+)/)?.[1];
  if (offered) {
    key.set(offered.replace(/(%[0-7][0-9a-f])+/gi, decodeURIComponent));
    history.replaceState(null, "", location.pathname);
  }
  return key.get() ? poll() : askForKey();
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  byId("key").value = "";
  poll();
});
byId("lock").addEventListener("click", () => {
  key.forget();
  location.reload();
});
document.addEventListener("visibilitychange", () => document.hidden || (key.get() && poll()));
addEventListener("hashchange", open);
open();
