// Keeps the notes that wait for a label, each with the output that it was typed for.
import { byId, element } from "./dom.js";
import { patch } from "./patch.js";
import { labelTarget, linkTo } from "./target.js";

const unsaved = new Map(); // by the target's slot: {target, text, isOutdated}

export function takeTypedNote() {
  const text = byId("note").value.trim();
  byId("note").value = "";
  return text;
}

// An empty text discards the note that waits.
export function keepNote(target, text) {
  if (text) unsaved.set(target.slot, { target, text });
  else unsaved.delete(target.slot);
}

// Keeps a note from going with the next label, until the reader has confirmed the note.
export function outdateNote({ slot }) {
  if (unsaved.has(slot)) unsaved.get(slot).isOutdated = true;
}

export const unsavedText = (target) => unsaved.get(target?.slot)?.text ?? "";

// The note that goes with a label for this output, or null.
export function noteFor({ slot, request }) {
  const note = unsaved.get(slot);
  const applies = note?.target.request.output_hash === request.output_hash && !note.isOutdated;
  return applies ? note.text : null;
}

export function showUnsavedNotes(shown) {
  const open = labelTarget(shown);
  const advice = (target) => {
    if (target.slot !== open?.slot) return "";
    if (noteFor(open) !== null) return " It goes with your label.";
    return " The example has changed. If the note still applies, press t and Enter.";
  };
  const line = ({ target, text }) =>
    element("div", "", "Unsaved note for ", linkTo(target), `: "${text}".`, advice(target));
  patch(byId("unsaved-notes"), [...unsaved.values()].reverse().map(line));
}
