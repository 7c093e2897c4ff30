// Gives labels and takes them back, through a source that has `label`.
import { enqueue, isActing, openExample, waitedFor } from "./actions.js";
import { addressOf, follow, go, here, isSame } from "./address.js";
import { byId, withProperties } from "./dom.js";
import { navigate, shown } from "./draw.js";
import { NEW_SCORE, showLabelStatus } from "./labelbar.js";
import { PAGE_SIZE } from "./list.js";
import {
  keepNote,
  noteFor,
  outdateNote,
  showUnsavedNotes,
  takeTypedNote,
  unsavedText,
} from "./notes.js";
import { NO_REPEAT } from "./repeats.js";
import { needsLabel } from "./review.js";
import { choicesFor, DIGITS, readChoice, scoreToLabel, WIN_OR_LOSS, YES_OR_NO } from "./scales.js";
import { isOverruled, scoreText } from "./scores.js";
import { labelTarget, linkTo, takeReplacement } from "./target.js";

// After this long, a key press is probably a retry, and not meant for the next example.
const MAX_TYPE_AHEAD_MS = 1500;

const undoable = []; // for each saved change, its target as it was before, and what was `saved`
let isMovingOn = false; // whether a label, and not the reader, is opening another example
let isAtEnd = false; // whether the open example has just been labelled, and none follows it
let isAfterPoint = false; // whether a decimal point, and since then only digits, were pressed

function refuse(words) {
  showLabelStatus("bad", words);
  return false;
}

function setNote(target, text) {
  keepNote(target, text);
  showUnsavedNotes(shown);
}

// Resolves to whether the server has confirmed the label. `onRefusal` is called if a retry is useless.
async function save({ request, name }, changes, onRefusal) {
  showLabelStatus("faint", "Saving…");
  try {
    await shown.source.label({ ...request, ...changes });
    return true;
  } catch (error) {
    if (error.isRefusal) onRefusal?.();
    return refuse(`The label of ${name} was not saved. ${error.message}`);
  }
}

async function saveUndoably(target, changes) {
  if (!(await save(target, changes))) return false;
  const { value } = { ...target.request, ...changes };
  const note = value === null ? "" : (changes.note ?? target.request.note);
  undoable.push({ ...target, saved: [value, note] });
  return true;
}

const sayDone = (verb, target, words) =>
  showLabelStatus("", `${verb} for `, linkTo(target), `: ${words}`);

function labelWords(report, { request: { score }, scorerValue }, value) {
  const words = `${score} ${scoreText(report, score, value)}.`;
  if (scorerValue === null) return words;
  return isOverruled({ is_label: true, value, raw: scorerValue })
    ? `${words} The scorer disagrees: it gave ${scoreText(report, score, scorerValue)}.`
    : `${words} The scorer agrees.`;
}

// The key that follows the open one. A review passes over those that need no label.
async function followingKey({ source, state, page }) {
  if (!state.review) return page.opened.next;
  const { key, ...listState } = state;
  let [rows, end] = [
    page.rows.slice(page.rows.findIndex((row) => row.key === key) + 1),
    page.start,
  ];
  for (;;) {
    const found = rows.find((row) => needsLabel(row, state.review));
    end += PAGE_SIZE;
    if (found || end >= page.total) return found?.key ?? null;
    ({ rows } = await source.page({ ...listState, page: String(end / PAGE_SIZE + 1) }));
  }
}

// Queues `change(target)` for the output that the reader will have seen by then. A note in the
// field goes with the key that is pressed after it was typed, however long that key then waits.
function enqueueChange(change) {
  const isOpening = !isActing() && !isSame(here(), shown.state, ["run", "key", "repeat"]);
  if (isOpening) return refuse("Another example is being opened, so that key had no effect.");
  if (waitedFor() > MAX_TYPE_AHEAD_MS) {
    return refuse("The server is slow, so that key had no effect.");
  }
  const note = takeTypedNote();
  enqueue(() => {
    const target = labelTarget(shown);
    if (!target) {
      byId("note").value ||= note;
      return refuse("This example has no output to label.");
    }
    if (note) setNote(target, note);
    if (!takeReplacement()) return change(target);
    outdateNote(target);
    showUnsavedNotes(shown);
    return refuse(`The run has changed ${target.name}, so that key had no effect. Read it again.`);
  }, note);
}

async function giveLabel(target, choice) {
  const [before, address] = [{ ...shown }, location.hash];
  const { value, problem } = readChoice(shown, choice);
  if (problem) return refuse(problem);
  if (isAtEnd && target.request.value !== null) {
    return refuse("That was the last, so that key had no effect. To change its label, press u.");
  }
  if (!(await saveUndoably(target, { value, note: noteFor(target) }))) return false;
  setNote(target, "");
  const next = await followingKey(before).catch(() => before.page.opened.next);
  const ending = next === null ? " That was the last." : "";
  sayDone("Saved", target, labelWords(before.report, target, value) + ending);
  if (next === null || address !== location.hash) {
    isAtEnd = address === location.hash;
    navigate();
    return false;
  }
  isMovingOn = true;
  openExample(next);
  isMovingOn = false;
  return true;
}

const pressValue = (choice) => enqueueChange((target) => giveLabel(target, choice));

// In "3.5", the 3 has already given a label, and the 5 must not label the next example.
function pressPoint() {
  isAfterPoint = true;
  const advice = "Press v before a number such as 3.5. Press u to undo the last label.";
  enqueue(() => refuse(`A decimal point and the digits after it have no effect. ${advice}`));
}

function endFraction({ key }) {
  if (!(key in DIGITS || key === "Shift")) isAfterPoint = false;
}

// If a second digit may follow, the first goes into the field, and Enter gives the number.
function pressKey(key) {
  if (key in DIGITS && isAfterPoint) return pressPoint();
  if (!(key in DIGITS && choicesFor(shown).needsEnter)) return pressValue(key);
  withProperties(byId("value"), { value: key }).focus();
}

// Changes the label that the open example has, and stays there.
async function changeLabel(target, changes, words) {
  const address = location.hash;
  if (target.request.value === null) return refuse("This example has no label.");
  if (!(await saveUndoably(target, changes))) return false;
  if (changes.note) setNote(target, "");
  sayDone("Saved", target, words);
  navigate();
  return address === location.hash;
}

const removeLabel = (target) => changeLabel(target, { value: null }, "its label is removed.");

// A labelled output gets the note at once. For any other, the note waits for the label.
function enterNote(note) {
  enqueueChange((target) => {
    setNote(target, note);
    return !note || target.request.value === null || changeLabel(target, { note }, "the note.");
  });
}

function editNote() {
  if (!isActing()) byId("note").value ||= unsavedText(labelTarget(shown));
  byId("note").focus();
}

async function undo() {
  const target = undoable.at(-1);
  if (!target) return refuse("There is no label to undo.");
  const { score, value } = target.request;
  const words = value === null ? "no label" : `${score} ${scoreText(shown.report, score, value)}`;
  // The server refuses to undo a change that someone else has replaced.
  if (!(await save(target, { replaces: target.saved }, () => undoable.pop()))) return false;
  undoable.pop();
  isAtEnd = false;
  sayDone("Undone", target, `it has ${words}, as before.`);
  go({ ...target.place, [here().review ? "review" : "score"]: score });
  navigate();
  return true;
}

function chooseScore(name) {
  byId("new-score").hidden = name !== NEW_SCORE;
  if (name === NEW_SCORE) return withProperties(byId("new-score"), { value: "" }).focus();
  byId("detail").focus();
  go(here().review ? { ...NO_REPEAT, review: name, key: null } : { score: name });
  navigate();
}

export function toggleReview() {
  const [{ run, review }, score] = [shown.state, scoreToLabel(shown)];
  showLabelStatus("");
  follow(addressOf(review ? { run, score } : { run, review: score, sort: "sample" }));
}

// Enter and Escape in a text field give the keys back to the example. Enter calls `use` with the
// text, and Escape calls `cancel`.
function onEnter(id, use, cancel) {
  byId(id).onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.stopPropagation();
    byId("detail").focus();
    if (event.key === "Enter") use(byId(id).value.trim());
    else cancel?.();
  };
}

// What was typed for one example must not go to another, unless it was typed ahead for that one.
function leaveExample() {
  isAtEnd = false;
  if (isMovingOn || (isActing() && document.activeElement.matches("#note, #value"))) return;
  const [target, note] = [labelTarget(shown), takeTypedNote()];
  if (target && note) setNote(target, note);
  byId("value").value = "";
}

// Connects the controls, and returns the function that each key calls.
export function startLabelling() {
  byId("labelling").hidden = byId("review").hidden = false;
  byId("review").onclick = toggleReview;
  byId("score").onchange = () => chooseScore(byId("score").value);
  byId("undo").onclick = () => enqueue(undo);
  byId("remove").onclick = () => enqueueChange(removeLabel);
  const nameScore = (name) => chooseScore(name || scoreToLabel(shown));
  const enterValue = (text) => {
    byId("value").value = "";
    if (text) pressValue(text);
  };
  onEnter("new-score", nameScore, nameScore);
  onEnter("value", enterValue, enterValue);
  onEnter("note", enterNote);
  window.addEventListener("popstate", leaveExample);
  window.addEventListener("keydown", endFraction, { capture: true });
  window.addEventListener("pointerdown", endFraction);
  byId("label-values").onclick = ({ target }) => {
    const key = target.closest("button")?.dataset.key;
    if (key) pressValue(key);
  };
  const editValue = () => byId("value").focus();
  const handlers = {
    u: byId("undo").onclick,
    x: byId("remove").onclick,
    t: editNote,
    v: editValue,
    ".": pressPoint,
    ",": pressPoint,
  };
  for (const key of Object.keys({ ...YES_OR_NO, ...WIN_OR_LOSS, ...DIGITS })) {
    handlers[key] = () => pressKey(key);
  }
  // Without this, the digit after a minus sign would be saved as a positive number.
  handlers["-"] = () => withProperties(byId("value"), { value: "-" }).focus();
  return handlers;
}
