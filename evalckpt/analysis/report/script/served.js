// The source of `evalckpt view`, which asks the server. main.js says what a source is.
import { here } from "./address.js";
import { start } from "./main.js";

const POLL_MILLISECONDS = 400;
const TOKEN = new URLSearchParams(location.search).get("token");

const serverUrl = (action, parameters) =>
  `api/${action}?${new URLSearchParams({ ...parameters, token: TOKEN })}`;

async function askServer(action, parameters, options) {
  const response = await fetch(serverUrl(action, parameters), options).catch(() => {
    throw new Error("The viewer does not answer. Check that `evalckpt view` is still running.");
  });
  if (!response.headers.get("content-type")?.includes("json"))
    throw new Error(await response.text());
  const answer = await response.json();
  if (!response.ok) {
    throw Object.assign(new Error(answer.error), { isRefusal: response.status === 400 });
  }
  return answer;
}

// Asks whether the run on the screen has changed. A hidden tab asks nothing.
async function watchServer(callback) {
  let seen = null;
  while (true) {
    await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
    if (document.hidden) continue;
    try {
      const version = await askServer("version", { run: here().run ?? "" });
      if (version === seen) continue;
      seen = version;
      await callback();
    } catch (error) {
      seen = null;
      callback(error);
    }
  }
}

const postLabel = ({ run, ...label }) =>
  askServer(
    "label",
    { run: run ?? "" },
    {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(label),
      referrerPolicy: "strict-origin", // With no referrer, some browsers send the origin "null".
    },
  );

start({
  heading: (run) => askServer("heading", { run }),
  describe: (run) => askServer("describe", { run }),
  page: (state) => askServer("page", state),
  picture: (run, name) => ({ source: serverUrl("picture", { run, name }), isShrunk: false }),
  watch: watchServer,
  label: postLabel,
});
