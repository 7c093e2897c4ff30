// Runs the reader's moves and labels in order. Key presses may outrun the server and the drawing,
// so each waits until the example that the one before it led to is on the screen.
import { go } from "./address.js";
import { byId } from "./dom.js";
import { drawn, shown } from "./draw.js";
import { countOf } from "./formats.js";
import { NO_REPEAT } from "./repeats.js";

const waiting = [];
let startedAt = null; // when the running action began

export const isActing = () => startedAt !== null;

// How long the running action has taken, in milliseconds.
export const waitedFor = () => (isActing() ? performance.now() - startedAt : 0);

// A hidden tab paints nothing, so its actions wait until it is shown.
const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));

// Runs the first action that waits. Resolves to whether the page is as the next action expects.
async function runAction() {
  const startedFrom = location.hash; // A click may lead elsewhere while an example is drawn.
  await drawn();
  if (startedFrom !== location.hash) return false;
  const hasWorked = await waiting.shift().action();
  const address = location.hash;
  const isDrawn = await drawn();
  if (hasWorked) await painted();
  return hasWorked && isDrawn && address === location.hash;
}

function dropWaiting() {
  const dropped = waiting.splice(0);
  if (!dropped.length) return;
  byId("label-status").append(
    ` ${countOf(dropped.length, "later key")} had no effect.`,
    ...dropped.flatMap(({ note }) => (note ? [` The note "${note}" was not saved.`] : [])),
  );
}

async function runActions() {
  byId("detail").ariaBusy = "true";
  try {
    while (waiting.length) {
      startedAt = performance.now();
      if (!(await runAction())) break;
    }
  } finally {
    dropWaiting();
    startedAt = null;
    byId("detail").ariaBusy = "false";
  }
}

// `action` resolves to false to cancel the actions that wait behind it. If it is cancelled itself,
// the reader is shown its `note`.
export function enqueue(action, note = "") {
  waiting.push({ action, note });
  if (!isActing()) runActions();
}

export const openExample = (key) => go({ ...NO_REPEAT, key });

// `way` is "previous" or "next".
export function move(way) {
  enqueue(() => {
    const key = shown.page?.opened?.[way] ?? null;
    if (key !== null) openExample(key);
    return key !== null;
  });
}
