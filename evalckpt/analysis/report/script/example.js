// Draws the panel that shows one example.
import { kindAndScore } from "./address.js";
import { byId, element, withKey } from "./dom.js";
import { formatCount, sideName } from "./formats.js";
import { patch } from "./patch.js";
import { REPEAT_PARAMETERS } from "./repeats.js";
import { scoreText, statusMark, tone } from "./scores.js";
import { highlight, wordsOf } from "./search.js";
import { drawNode, errorBox } from "./values.js";

const section = (title, ...parts) =>
  parts.some(Boolean) && withKey(element("section", "", element("h3", "", title), ...parts), title);

function judgement({ name, value, why, error, is_label, raw, note }, view) {
  if (error) return errorBox(`the scorer ${name} failed`, error, view);
  const chip = (words, one) =>
    element(
      "span",
      `chip ${tone(view.report, name, one)}`,
      `${words} ${scoreText(view.report, name, one)}`,
    );
  const reasons = why && drawNode(why, view);
  if (!is_label) {
    return element("div", why ? "judgement" : "judgement alone", chip(`${name}:`, value), reasons);
  }
  return element(
    "div",
    "judgement",
    chip(`${name}, as labelled:`, value),
    note && element("div", "text", element("span", "faint", "note: "), note),
    (raw ?? null) !== null && element("div", "", chip("the scorer gave", raw)),
    reasons,
  );
}

const shellQuoted = (word) =>
  /^[\w./@=,:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

function showCommand(view, side, repeat) {
  const [path, key] = [view.report.paths[side], view.key].map(shellQuoted);
  const command = `evalckpt show --json${repeat ? ` --repeat ${repeat}` : ""} -- ${path} ${key}`;
  return section("To print it in full", element("pre", "", command));
}

function result(one, side, target, view) {
  const part = (node) => node !== undefined && drawNode(node, view);
  const verdicts = (one.verdicts ?? []).map((verdict) => judgement(verdict, view));
  const wanted =
    target && element("div", "text", element("span", "faint", `${target[0]}: `), target[1]);
  const facts = [one.status, one.cost, one.is_cut_off && "cut off by the token limit", one.outage];
  const isBad = one.error || one.is_cut_off || one.outage || one.status === "damaged";
  const steps = section(one.status === "done" ? "Steps" : "How far it got", part(one.steps));
  return element(
    "div",
    "",
    element("p", isBad ? "facts bad" : "facts faint", facts.filter(Boolean).join(" · ")),
    section("Reference, from the input", one.hidden && wanted),
    section("Scores", verdicts.length > 0 && wanted, ...verdicts),
    steps && withKey(steps, "Steps"),
    section("Output", part(one.output)),
    section("The baseline's output, in the judge's prompt", part(one.comparison)),
    one.error && errorBox(`the task ${one.status}`, one.error, view),
    section("Steps of the scorers", part(one.judging)),
    section("Metadata", part(one.metadata)),
    view.report.is_cut && showCommand(view, side, one.repeat),
  );
}

// The sign and the CSS class of a repeat, by the filter's score or else by all its yes/no scores.
function repeatMark(one, side, { report, state }) {
  const [, score] = kindAndScore(report, side, state.show);
  const verdicts = (one.verdicts ?? []).filter(({ name }) => !score || name === score.name);
  const tones = verdicts.map(({ name, value }) => tone(report, name, value));
  if (statusMark(one)) return statusMark(one);
  if (tones.includes("bad")) return ["✗", "bad"];
  if (verdicts.some(({ error }) => error)) return ["⚠ scorer failed", "failed"];
  return tones.includes("good") ? ["✓", "good"] : ["", ""];
}

function repeatButtons(repeats, chosen, side, view) {
  const button = (one) => {
    const [sign, cssClass] = repeatMark(one, side, view);
    const made = element("button", cssClass, `repeat ${one.repeat ?? 0} ${sign}`.trim());
    made.ariaPressed = one === chosen;
    made.dataset.parameter = REPEAT_PARAMETERS[side];
    return withKey(made, one.repeat ?? 0);
  };
  return repeats.length > 1 && element("div", "repeats", ...repeats.map(button));
}

function sidePanel(example, side, one, view) {
  const letter = sideName(view.report, side);
  const title = letter && element("p", `run ${letter}`, `${letter}: ${view.report.paths[side]}`);
  const target = example.targets[side] ?? example.targets[0];
  const parts = one
    ? [
        repeatButtons(example.sides[side], one, side, view),
        withKey(result(one, side, target, view), one.repeat ?? 0),
      ]
    : [element("p", "faint", "not in this run")];
  return withKey(element("div", "", title, ...parts), side);
}

function inputsOf(example, view) {
  const input = (node) =>
    node === null ? element("p", "faint", "not saved yet") : drawNode(node, view);
  if (example.inputs.length === 1) return [section("Input", input(example.inputs[0]))];
  const both = example.inputs.map((node, n) =>
    element("div", "", section(`Input in ${"ab"[n]}`, input(node))),
  );
  return [
    element("p", "omission", "This example was edited between the runs."),
    element("div", "sides", ...both),
  ];
}

// Takes `shown` from draw.js.
export function showExample({ source, report, state, page, repeats }) {
  const { key, label, example, place, previous, next } = page.opened;
  const picture = (name) => source.picture(state.run ?? "", name);
  const view = { report, state, key, picture, isExact: Boolean(state.exact) };
  const sides = repeats.map((one, side) => sidePanel(example, side, one, view));
  const parts = example
    ? [...inputsOf(example, view), withKey(element("div", "sides", ...sides), "results")]
    : [element("p", "bad", "This page has no example with that key.")];
  const content = withKey(element("div", "", ...parts), JSON.stringify([state.run, key, state.q]));
  const isNew = byId("detail").firstChild?.dataset.key !== content.dataset.key;
  patch(byId("opened"), [label]);
  byId("opened").title = key;
  patch(byId("place"), [
    place !== null && `${formatCount(place + 1)} of ${formatCount(page.total)}`,
  ]);
  byId("exact").ariaPressed = view.isExact;
  byId("earlier").ariaDisabled = previous === null;
  byId("later").ariaDisabled = next === null;
  patch(byId("detail"), [highlight(content, wordsOf(state.q))]);
  if (isNew) byId("detail").scrollTop = 0;
}
