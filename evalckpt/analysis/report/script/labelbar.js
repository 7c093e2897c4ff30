// Draws the controls for labelling, below the open example.
import { byId, element, withKey } from "./dom.js";
import { setOptions } from "./menus.js";
import { patch } from "./patch.js";
import { choicesFor, scoreToLabel } from "./scales.js";
import { hasLabel, scoreText, verdictOf } from "./scores.js";

export const NEW_SCORE = ""; // the menu's value for a name that is yet to be typed

export function showLabelStatus(cssClass, ...parts) {
  byId("label-status").className = cssClass;
  byId("label-status").replaceChildren(...parts);
}

export function showLabelBar(shown) {
  const [name, [repeat]] = [scoreToLabel(shown), shown.repeats];
  const { buttons, range, needsEnter } = choicesFor(shown);
  const names = new Set([...shown.report.scores.map((score) => score.name), name]);
  const options = [...[...names].map((one) => [one, one]), [NEW_SCORE, "a new score…"]];
  setOptions(byId("score"), options, byId("new-score").hidden ? name : NEW_SCORE);
  const button = ([key, value]) => {
    const word = key !== String(value) && ` ${scoreText(shown.report, name, value)}`;
    const made = withKey(element("button", "", element("kbd", "", key), word), key);
    made.ariaPressed = hasLabel(repeat, name) && verdictOf(repeat, name).value === value;
    made.ariaDisabled = !repeat?.output_hash;
    return made;
  };
  // The order of an object's keys would put negative numbers last. Letters keep their order.
  const ordered = Object.entries(buttons).sort(([a], [b]) => a - b || 0);
  patch(byId("label-values"), ordered.map(button));
  byId("other-value").hidden = !range;
  byId("value").placeholder = needsEnter ? "a number, then Enter" : "other, then Enter";
  byId("remove").ariaDisabled = !hasLabel(repeat, name);
}
