// The output that a label would go to, and whether it was replaced while the reader looked at it.
import { addressWith } from "./address.js";
import { element, withProperties } from "./dom.js";
import { showLabelStatus } from "./labelbar.js";
import { scoreToLabel } from "./scales.js";
import { verdictOf } from "./scores.js";

let lastSeen = {}; // the `slot` and `hash` of the last output on the screen, and `isReplaced`

// The output on the screen, or null. `request` would restore the label that the output has now.
export function labelTarget(shown) {
  const [repeat] = shown.repeats;
  if (!repeat?.output_hash) return null;
  const [score, { key, label: name }] = [scoreToLabel(shown), shown.page.opened];
  const { is_label, value, note, exact_note, raw } =
    verdictOf(repeat, score) ?? repeat.hidden ?? {};
  const place = { run: shown.state.run ?? "", key, repeat: repeat.repeat ?? 0 };
  const request = {
    ...place,
    output_hash: repeat.output_hash,
    score,
    value: is_label ? value : null,
    note: exact_note ?? note ?? "",
  };
  const scorerValue = (is_label ? raw : value) ?? null;
  return { request, name, place, slot: JSON.stringify(place), scorerValue };
}

export const linkTo = ({ name, place }) =>
  withProperties(element("a", "", name), { href: addressWith(place) });

// Call this after each draw. While an example runs again it has no output, and `lastSeen` stays.
export function watchOutput(shown) {
  const target = labelTarget(shown);
  if (!target) {
    if (shown.state.key !== lastSeen.key) lastSeen = {};
    return;
  }
  const { key, output_hash: hash } = target.request;
  if (target.slot === lastSeen.slot && hash === lastSeen.hash) return;
  lastSeen = { key, slot: target.slot, hash, isReplaced: target.slot === lastSeen.slot };
  if (lastSeen.isReplaced) {
    showLabelStatus("bad", `The run has just changed ${target.name}. Read it again.`);
  }
}

// Whether the output on the screen has been replaced since this was last asked.
export function takeReplacement() {
  const { isReplaced } = lastSeen;
  lastSeen.isReplaced = false;
  return Boolean(isReplaced);
}
