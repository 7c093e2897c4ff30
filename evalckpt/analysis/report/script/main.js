// Starts the page, and turns the reader's clicks and keys into new URLs.
//
// The page draws from a source, which is embedded.js or served.js, and `start(source)` starts it.
// Every method but `picture` and `watch` is async, and throws an Error with a message for the reader.
// `run` is the run's name in a suite, and otherwise "". A key is a string, as the URL spells it.
//
// describe(run) gives null if `run` has no list of examples, as on a suite's front page, or else
//   paths      one, or two for a comparison
//   is_cut     whether anything was left out
//   scores     [{name, is_share, is_lower_better, scale, baseline}]. `scale` is a judge's lowest and
//              highest score, and `baseline` the run that a pairwise judge compares with, or null.
//   filters    [{name, label, count}]; `count`, in examples, is optional. A name is a selection's,
//              or "no:", "yes:", "range:" or "none:" and then a score's.
//   orders     [{name, label}]. A name is "up:" or "down:" and then a score's, "seconds", "cost" or
//              "key". The order "sample" lists the finished examples as `sample` would draw them.
//   facets     the names of the fields that the scores can be broken down by
//
// page(state) takes the URL's parameters, all optional strings: run, q, show, least, most, by,
// is (":" and then a value), sort, page (from 1), key and review. It gives
//   total      how many examples match
//   start      the place of the first row, from 0. If `key` matches, its page is the one given.
//   rows       up to 50 of {key, label, example}, where `example` is Example.to_json in examples.py
//   breakdown  the table for `by` as rows of strings, headings first, or null
//   values     the value of `by` in each row of that table after the first, or []
//   progress   optionally, a sentence that says that more matches may yet be found
//   opened     null without `key`, or else {key, label, example, place, previous, next}. `example` is
//              null for an unknown key. `place` counts from 0, and `previous` and `next` are keys;
//              all three are null if the example does not match. With `review` and no `key`, it is
//              the first example that has no label for that score, or null if all have one.
//
// picture(run, name) gives {source, isShrunk} for an image node, or null. `source` is a URL.
//
// A served source also has:
//   heading(run)     the HTML above the list, or of the front page
//   watch(callback)  calls callback() when a run has changed or the server is back, and
//                    callback(error) when the server cannot be reached
//   label({run, key, repeat, output_hash, score, value, note})
//                    resolves once the label is durable. A `value` of null takes it back.
//                    A `note` of null keeps the label's note, and "" removes it.
//                    With `replaces`, a value and a note, it fails unless the label is still that.
import { enqueue, isActing, move, openExample } from "./actions.js";
import { follow, go, here } from "./address.js";
import { TEXT_FIELDS } from "./controls.js";
import { byId } from "./dom.js";
import { drawn, navigate, refresh, showNotice, shown } from "./draw.js";
import { startLabelling, toggleReview } from "./labelling.js";
import { PAGE_SIZE } from "./list.js";
import { NO_REPEAT } from "./repeats.js";

const FIRST_PAGE = { ...NO_REPEAT, page: null, key: null };

// Closes the example, and goes `change` pages on from the one that is shown.
function turnPage(change) {
  const number = shown.page.start / PAGE_SIZE + 1 + change;
  if (change && (number < 1 || (number - 1) * PAGE_SIZE >= shown.page.total)) return;
  go({ ...FIRST_PAGE, page: number > 1 ? String(number) : null });
}

const closeExample = () => (shown.state.review ? toggleReview() : turnPage(0));

async function revealList() {
  await drawn();
  const isHidden = byId("examples").getBoundingClientRect().top > innerHeight - 150;
  if (isHidden) document.querySelector("main").scrollIntoView();
}

function connectList() {
  for (const [id, name] of Object.entries(TEXT_FIELDS)) {
    byId(id).oninput = () =>
      go({ ...FIRST_PAGE, [name]: byId(id).value }, name in here() && byId(id).value !== "");
  }
  for (const name of ["show", "by", "is", "sort"]) {
    const dependent = { show: { least: null, most: null }, by: { is: null } }[name];
    byId(name).onchange = () => go({ ...FIRST_PAGE, ...dependent, [name]: byId(name).value });
  }
  byId("previous").onclick = () => turnPage(-1);
  byId("next").onclick = () => turnPage(1);
  byId("more").onclick = async () => {
    turnPage(1);
    await drawn();
    document.querySelector("#examples tbody a")?.focus();
    document.querySelector("main").scrollIntoView();
  };
  byId("examples").onclick = ({ target }) => {
    const row = target.closest("tbody tr");
    if (row && !target.closest("a")) openExample(row.dataset.key);
  };
  document.addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    follow(link.hash);
    // These links filter the list, which may be out of sight.
    if (link.closest(".cards, #breakdown")) revealList();
    else if (link.closest("header, #back")) window.scrollTo(0, 0);
  });
}

function connectExample(labelHandlers) {
  byId("earlier").onclick = () => move("previous");
  byId("later").onclick = () => move("next");
  byId("close").onclick = closeExample;
  byId("exact").onclick = () => go({ exact: here().exact ? null : "1" });
  byId("detail").onclick = ({ target }) => {
    const { parameter, key } = target.closest(".repeats button")?.dataset ?? {};
    if (parameter) go({ [parameter]: key });
  };
  const [later, earlier] = [byId("later").onclick, byId("earlier").onclick];
  const keys = {
    j: later,
    ArrowRight: later,
    k: earlier,
    ArrowLeft: earlier,
    Escape: () => (isActing() ? enqueue(closeExample) : closeExample()), // after keys typed ahead
  };
  document.onkeydown = (event) => {
    const isTyping = event.target.matches("input, select") && event.key !== "Escape";
    const isOpen = document.querySelector("dialog").open;
    if (!isOpen || isTyping || event.altKey || event.ctrlKey || event.metaKey) return;
    // Some keyboards need Shift for a digit, and Caps Lock may be on.
    const labelHandler = labelHandlers[event.key.toLowerCase()];
    const act = labelHandler ?? (!event.shiftKey && keys[event.key]);
    if (!act) return;
    event.preventDefault();
    if (!(labelHandler && event.repeat)) act(); // A key that is held down gives one label.
  };
}

export function start(source) {
  shown.source = source;
  byId("incomplete").remove();
  connectList();
  connectExample(source.label ? startLabelling() : {});
  window.onpopstate = navigate;
  navigate();
  source.watch?.((error) =>
    error
      ? showNotice("The server does not answer, so this page may be out of date. Trying again…")
      : refresh(),
  );
}
