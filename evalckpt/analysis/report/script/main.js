// Draws the page for its address, and turns what the reader does into a new address.
import { go, here } from "./address.js";
import { bookOf } from "./books.js";
import { byId } from "./dom.js";
import { showExample } from "./example.js";
import { matches } from "./filters.js";
import { PAGE, showControls, showList } from "./list.js";
import { textsOf, wordsOf } from "./search.js";

const panel = document.querySelector("dialog");
const headers = [...document.querySelectorAll("header.book")];
const listed = { book: null, question: null, rows: [], start: null };
let turn = 0; // Drawing waits for data, and a later address overtakes an earlier one.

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
  const [mine, state] = [++turn, here()];
  const header = showHeader(state);
  if (!header) return showPanel(false, -1);
  document.body.ariaBusy = "true";
  const book = await bookOf(header.dataset.id);
  if (mine !== turn) return;
  showControls(book, state);
  const question = JSON.stringify([
    book.id,
    ...["q", "show", "least", "most", "by", "is", "sort"].map((name) => state[name]),
  ]);
  if (state.q && question !== listed.question) byId("count").textContent = "Searching…";
  const rows = question === listed.question ? listed.rows : await matches(book, state);
  const row = book.keys.indexOf(state.key);
  const asked = rows.includes(row) ? rows.indexOf(row) / PAGE : (Number(state.page) || 1) - 1;
  const start = PAGE * Math.max(0, Math.floor(Math.min(asked, (rows.length - 1) / PAGE)));
  const wanted = rows.slice(start, start + PAGE).map((one) => book.example(one));
  const [example, ...examples] = await Promise.all([row < 0 ? null : book.example(row), ...wanted]);
  if (mine !== turn) return;
  const words = wordsOf(state.q);
  const isSearching = byId("count").textContent === "Searching…";
  const isSame = question === listed.question && start === listed.start && !isSearching;
  if (!isSame) showList(book, rows, start, examples, words);
  Object.assign(listed, { book, question, rows, start });
  if ("key" in state) showExample(book, row, example, rows, state, words);
  showPanel("key" in state, row);
  document.body.ariaBusy = "false";
  setTimeout(() => textsOf(book), 300); // so that the first search need not wait
}

const pageNumber = (change) => {
  const number = listed.start / PAGE + 1 + change;
  return number > 1 ? String(number) : null;
};
const closed = (change) => ({ page: pageNumber(change), key: null, repeat: null });
const afresh = { page: null, key: null, repeat: null };

for (const [id, name] of Object.entries({ search: "q", least: "least", most: "most" })) {
  byId(id).oninput = () =>
    go({ ...afresh, [name]: byId(id).value }, name in here() && byId(id).value !== "");
}
for (const name of ["show", "by", "is", "sort"]) {
  const dependent = { show: { least: null, most: null }, by: { is: null } }[name];
  byId(name).onchange = () => go({ ...afresh, ...dependent, [name]: byId(name).value });
}
byId("previous").onclick = () => go(closed(-1));
byId("next").onclick = () => go(closed(1));
byId("more").onclick = () => {
  go(closed(1));
  document.querySelector("main").scrollIntoView();
};
// From the address and not from what is drawn, so that keys may be pressed faster than that.
const move = (change) => () => {
  const { book, rows } = listed;
  const row = rows[rows.indexOf(book.keys.indexOf(here().key)) + change];
  if (row !== undefined) go({ key: book.keys[row], repeat: null });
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

// A link among the figures leads to the list, which may be out of sight.
for (const link of document.querySelectorAll(".cards a")) {
  link.onclick = () => document.querySelector("main").scrollIntoView();
}

window.onpopstate = draw;
draw();
