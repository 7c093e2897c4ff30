// Draws the page for the current URL, and turns the reader's actions into new URLs.
import { go, here } from "./address.js";
import { byId } from "./dom.js";
import { showExample } from "./example.js";
import { matches } from "./filters.js";
import { PAGE_SIZE, showControls, showList } from "./list.js";
import { reportOf } from "./reports.js";
import { textsOf, wordsOf } from "./search.js";

const panel = document.querySelector("dialog");
const headers = [...document.querySelectorAll("header.report")];
const listed = { report: null, query: null, rows: [], start: null };
let lastDraw = 0; // A draw waits for data, and gives up if a later one has begun.

function showHeader(state) {
  const header = headers.find(({ dataset }) => dataset.name === (state.run ?? ""));
  for (const other of headers) other.hidden = other !== header;
  if (byId("front")) byId("front").hidden = Boolean(header);
  byId("back").hidden = !(header && byId("front"));
  document.querySelector("main").hidden = !header;
  return header;
}

function showPanel(isOpen, row) {
  const wasOpen = panel.open;
  const before = document.querySelector("#examples [aria-current]");
  const line = document.querySelector(`#examples [data-row="${row}"]`);
  document.body.classList.toggle("reading", isOpen);
  panel.open = isOpen;
  before?.removeAttribute("aria-current");
  line?.setAttribute("aria-current", "true");
  line?.scrollIntoView({ block: "nearest" });
  if (isOpen && !wasOpen) byId("detail").focus();
  if (wasOpen && !isOpen && !document.activeElement.matches("input, select"))
    before?.querySelector("a").focus();
}

async function draw() {
  const [thisDraw, state] = [++lastDraw, here()];
  const header = showHeader(state);
  if (!header) return showPanel(false, -1);
  document.body.ariaBusy = "true";
  const report = await reportOf(header.dataset.id);
  if (thisDraw !== lastDraw) return;
  showControls(report, state);
  const query = JSON.stringify([
    report.id,
    ...["q", "show", "least", "most", "by", "is", "sort"].map((name) => state[name]),
  ]);
  if (state.q && query !== listed.query) byId("count").textContent = "Searching…";
  const rows = query === listed.query ? listed.rows : await matches(report, state);
  const row = report.keys.indexOf(state.key);
  const asked = rows.includes(row) ? rows.indexOf(row) / PAGE_SIZE : (Number(state.page) || 1) - 1;
  const start = PAGE_SIZE * Math.max(0, Math.floor(Math.min(asked, (rows.length - 1) / PAGE_SIZE)));
  const wanted = rows.slice(start, start + PAGE_SIZE).map((one) => report.example(one));
  const [example, ...examples] = await Promise.all([
    row < 0 ? null : report.example(row),
    ...wanted,
  ]);
  if (thisDraw !== lastDraw) return;
  const words = wordsOf(state.q);
  const isSearching = byId("count").textContent === "Searching…";
  const isSame = query === listed.query && start === listed.start && !isSearching;
  if (!isSame) showList(report, rows, start, examples, words);
  Object.assign(listed, { report, query, rows, start });
  if ("key" in state) showExample(report, row, example, rows, state, words);
  showPanel("key" in state, row);
  document.body.ariaBusy = "false";
  setTimeout(() => textsOf(report), 300); // so that the first search need not wait
}

const pageNumber = (change) => {
  const number = listed.start / PAGE_SIZE + 1 + change;
  return number > 1 ? String(number) : null;
};
const closed = (change) => ({ page: pageNumber(change), key: null, repeat: null });
const firstPage = { page: null, key: null, repeat: null };

for (const [id, name] of Object.entries({ search: "q", least: "least", most: "most" })) {
  byId(id).oninput = () =>
    go({ ...firstPage, [name]: byId(id).value }, name in here() && byId(id).value !== "");
}
for (const name of ["show", "by", "is", "sort"]) {
  const dependent = { show: { least: null, most: null }, by: { is: null } }[name];
  byId(name).onchange = () => go({ ...firstPage, ...dependent, [name]: byId(name).value });
}
byId("previous").onclick = () => go(closed(-1));
byId("next").onclick = () => go(closed(1));
byId("more").onclick = () => {
  go(closed(1));
  document.querySelector("main").scrollIntoView();
};
// Starts from the URL, not from what is drawn, since key presses may outrun the drawing.
const move = (change) => () => {
  const { report, rows } = listed;
  const row = rows[rows.indexOf(report.keys.indexOf(here().key)) + change];
  if (row !== undefined) go({ key: report.keys[row], repeat: null });
};
byId("earlier").onclick = move(-1);
byId("later").onclick = move(1);
byId("close").onclick = () => go(closed(0));
byId("exact").onclick = () => go({ exact: here().exact ? null : "1" });

const KEYS = {
  j: "later",
  ArrowRight: "later",
  k: "earlier",
  ArrowLeft: "earlier",
  Escape: "close",
};
document.onkeydown = (event) => {
  const isTyping = event.target.matches("input, select") && event.key !== "Escape";
  if (!panel.open || isTyping || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey)
    return;
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  byId(KEYS[event.key]).click();
};

// A link in a card filters the list, which may be out of sight.
for (const link of document.querySelectorAll(".cards a")) {
  link.onclick = () => document.querySelector("main").scrollIntoView();
}

window.onpopstate = draw;
draw();
