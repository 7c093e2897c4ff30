// Asks the source for what the URL describes, and draws it. It does so again when a run changes.
import { addressWith, here, isSame, QUERY } from "./address.js";
import { revealChosenValue, showControls } from "./controls.js";
import { byId, element } from "./dom.js";
import { showExample } from "./example.js";
import { showLabelBar } from "./labelbar.js";
import { PAGE_SIZE, showList } from "./list.js";
import { showUnsavedNotes } from "./notes.js";
import { patch } from "./patch.js";
import { REPEAT_PARAMETERS, repeatToShow } from "./repeats.js";
import { blinded, reviewState, showReviewBar } from "./review.js";
import { rememberPosition } from "./scrolling.js";
import { watchOutput } from "./target.js";

const RETRY_MS = 2000;

// What is on the screen. `repeats` has the open example's repeat on each side.
export const shown = { source: null, state: {}, report: null, html: null, page: null, repeats: [] };

let lastDraw = Promise.resolve();
let navigationCount = 0; // A draw waits for data, and gives up if the reader has moved on.
let refreshes = Promise.resolve();
let isRefreshWaiting = false;

export function showNotice(words) {
  byId("notice").textContent = words;
}

function showHeader({ state, html, report }) {
  if (html !== undefined) {
    const parsed = element("div");
    parsed.innerHTML = html; // The server has escaped all users' text.
    if (!document.querySelector("body > header")) byId("back").after(element("header"));
    patch(document.querySelector("body > header"), [...parsed.childNodes]);
  } else {
    for (const header of document.querySelectorAll("header.report")) {
      header.hidden = header.dataset.name !== (state.run ?? "");
    }
    if (byId("front")) byId("front").hidden = Boolean(report);
  }
  byId("back").hidden = !state.run || (html === undefined && !report);
  document.body.classList.toggle("reviewing", Boolean(state.review && report));
  document.querySelector("main").hidden = !report;
}

function showPanel(isOpen, lastRow) {
  const panel = document.querySelector("dialog");
  const [wasOpen, hadFocus] = [panel.open, panel.contains(document.activeElement)];
  document.body.classList.toggle("reading", isOpen);
  panel.open = isOpen;
  if (isOpen && !wasOpen) byId("detail").focus();
  if (!isOpen && hadFocus) lastRow?.querySelector("a").focus();
}

// The reader's choice, or else the repeat that is on the screen, or else the one that matches.
function chosenRepeats({ report, state, page }, before) {
  const isSameView = isSame(state, before.state, [...QUERY, ...REPEAT_PARAMETERS, "key", "review"]);
  return (page?.opened?.example?.sides ?? []).map((repeats, side) => {
    const onScreen = isSameView && before.repeats[side];
    const number = onScreen ? (onScreen.repeat ?? 0) : state[REPEAT_PARAMETERS[side]];
    const chosen = repeats.find(({ repeat }) => String(repeat ?? 0) === String(number));
    return chosen ?? repeatToShow(report, repeats, side, state);
  });
}

async function load(isRefresh) {
  const { source } = shown;
  const { review, ...plain } = here();
  const state = review && source.label ? reviewState(here()) : plain;
  const run = state.run ?? "";
  const isKnown = !isRefresh && shown.report && run === (shown.state.run ?? "");
  const [report, html] = isKnown
    ? [shown.report, shown.html]
    : await Promise.all([source.describe(run), source.heading?.(run)]);
  if (!report) return { state, report, html, page: null };
  // An open example that no longer matches keeps its page and its neighbours.
  const last = isSame(state, shown.state, [...QUERY, "key"]) && shown.page?.opened;
  const page = await source.page(
    last ? { ...state, page: String(shown.page.start / PAGE_SIZE + 1) } : state,
  );
  if (last && page.opened?.place === null) {
    Object.assign(page.opened, { previous: last.previous, next: last.next });
  }
  if (page.opened) state.key = page.opened.key;
  return { state, report, html, page: state.review ? blinded(page, report, state.review) : page };
}

function render(loaded) {
  const [before, { state, report, page }] = [{ ...shown }, loaded];
  const currentRow = () => document.querySelector("#examples [aria-current]");
  const lastRow = currentRow();
  Object.assign(shown, loaded, { repeats: chosenRepeats(loaded, before) });
  // In a review the server picks the example. With its key in the URL, it stays open once labelled.
  if (state.key !== here().key) history.replaceState(null, "", addressWith({ key: state.key }));
  showHeader(loaded);
  if (page) {
    showControls(report, page, state);
    showList(report, page, state);
    if (page.opened) showExample(shown);
    if (shown.source.label) {
      showReviewBar(shown);
      watchOutput(shown);
      showLabelBar(shown);
      showUnsavedNotes(shown);
    }
  }
  showPanel(Boolean(page?.opened), lastRow);
  if (state.is !== before.state.is) revealChosenValue();
  if (state.key !== before.state.key) currentRow()?.scrollIntoView({ block: "nearest" });
}

function renderInPlace(loaded) {
  const restorers = [
    rememberPosition(document.scrollingElement, [...document.querySelectorAll("header, main")]),
    rememberPosition(byId("detail"), [byId("detail")]),
  ];
  render(loaded);
  for (const restore of restorers) restore();
}

// Resolves to whether the page now shows what the URL asks for.
async function draw(isRefresh) {
  const mine = navigationCount;
  try {
    const loaded = await load(isRefresh);
    if (mine !== navigationCount) return false;
    (isRefresh ? renderInPlace : render)(loaded);
    showNotice("");
    return true;
  } catch (error) {
    if (mine !== navigationCount) return false;
    if (shown.source.watch) {
      showNotice(`${error.message} Trying again…`);
      setTimeout(refresh, RETRY_MS);
    } else showNotice(`This report cannot be read (${error.message}). Copy or export it again.`);
    return false;
  }
}

// Draws the page for the current URL.
export function navigate() {
  const mine = ++navigationCount;
  document.body.ariaBusy = "true";
  if (here().q && here().q !== shown.state.q) byId("count").textContent = "Searching…";
  lastDraw = draw(false).finally(() => {
    if (mine === navigationCount) document.body.ariaBusy = "false";
  });
}

// Waits for the reader's last move to be drawn, and resolves to whether it could be.
export async function drawn() {
  for (;;) {
    const awaited = lastDraw;
    const isDrawn = await awaited;
    if (awaited === lastDraw) return isDrawn;
  }
}

// Draws the same view with new data. Refreshes run one at a time, and give way to the reader's moves.
export function refresh() {
  if (isRefreshWaiting) return;
  isRefreshWaiting = true;
  refreshes = refreshes.then(async () => {
    await drawn();
    isRefreshWaiting = false;
    const mine = navigationCount;
    if (await draw(true)) lastDraw = Promise.resolve(true);
    else if (mine !== navigationCount) refresh();
  });
}
