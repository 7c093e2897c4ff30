// Draws the panel that shows one example.
import { go } from "./address.js";
import { byId, element, formatCount, formatValue, sideName, withProperties } from "./dom.js";
import { repeatToShow, tone } from "./list.js";
import { highlight } from "./search.js";
import { drawNode, errorBox } from "./values.js";

const section = (title, ...parts) =>
  parts.some(Boolean) ? [element("h3", "", title), ...parts] : [];

function judgement({ name, value, why, error }, view) {
  if (error) return errorBox(`the scorer ${name} failed`, error, view);
  const cssClass = tone(view.report, name, value);
  const chip = element(
    "span",
    `chip ${cssClass}`,
    `${name}: ${formatValue(cssClass ? Boolean(value) : value)}`,
  );
  return element("div", why ? "judgement" : "judgement alone", chip, why && drawNode(why, view));
}

const shellQuoted = (word) =>
  /^[\w./@=,:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

function showCommand(view, side, repeat) {
  const [path, key] = [view.report.paths[side], view.report.keys[view.row]].map(shellQuoted);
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
  return [
    element("p", isBad ? "bad" : "faint", facts.filter(Boolean).join(" · ")),
    ...section("Scores", verdicts.length > 0 && wanted, ...verdicts),
    ...section(one.status === "done" ? "Steps" : "How far it got", part(one.steps)),
    ...section("Output", part(one.output)),
    one.error && errorBox("the task failed", one.error, view),
    ...section("Steps of the scorers", part(one.judging)),
    ...section("Metadata", part(one.metadata)),
    ...(view.report.is_cut ? showCommand(view, side, one.repeat) : []),
  ];
}

function repeatButtons(repeats, chosen, view) {
  const button = (one) => {
    const first = one.verdicts?.[0];
    const cssClass = one.error ? "bad" : first ? tone(view.report, first.name, first.value) : "";
    const sign = { good: " ✓", bad: " ✗" }[cssClass] ?? "";
    const made = element(
      "button",
      one === chosen ? "" : cssClass,
      `repeat ${one.repeat ?? 0}${sign}`,
    );
    made.setAttribute("aria-pressed", one === chosen);
    return withProperties(made, { onclick: () => go({ repeat: String(one.repeat ?? 0) }) });
  };
  return repeats.length > 1 && element("div", "repeats", ...repeats.map(button));
}

function sidePanel(example, side, state, view) {
  const [repeats, letter] = [example.sides[side], sideName(view.report, side)];
  const title = letter && element("p", `run ${letter}`, `${letter}: ${view.report.paths[side]}`);
  const one =
    repeats.find(({ repeat }) => String(repeat ?? 0) === state.repeat) ??
    repeatToShow(view.report, repeats);
  if (!one) return element("div", "", title, element("p", "faint", "not in this run"));
  const target = example.targets[side] ?? example.targets[0];
  return element(
    "div",
    "",
    title,
    repeatButtons(repeats, one, view),
    ...result(one, side, target, view),
  );
}

function inputsOf(example, view) {
  const input = (node) =>
    node === null ? element("p", "faint", "not saved yet") : drawNode(node, view);
  if (example.inputs.length === 1) return section("Input", input(example.inputs[0]));
  const both = example.inputs.map((node, n) =>
    element("div", "", ...section(`Input in ${"ab"[n]}`, input(node))),
  );
  return [
    element("p", "omission", "This example was edited between the runs."),
    element("div", "sides", ...both),
  ];
}

// If the page does not have the key, `row` is -1 and `example` is null.
export function showExample(report, row, example, rows, state, words) {
  const view = { report, row, isExact: Boolean(state.exact) };
  const place = rows.indexOf(row);
  const parts = example
    ? [
        ...inputsOf(example, view),
        element(
          "div",
          "sides",
          ...example.sides.map((_, side) => sidePanel(example, side, state, view)),
        ),
      ]
    : [element("p", "bad", "This page has no example with that key.")];
  const isNew = byId("opened").title !== state.key;
  withProperties(byId("opened"), {
    textContent: row < 0 ? state.key : report.label(row),
    title: state.key,
  });
  byId("place").textContent =
    place < 0 ? "" : `${formatCount(place + 1)} of ${formatCount(rows.length)}`;
  byId("exact").setAttribute("aria-pressed", view.isExact);
  byId("earlier").disabled = place <= 0;
  byId("later").disabled = place + 1 >= rows.length;
  byId("detail").replaceChildren(highlight(element("div", "", ...parts), words));
  if (isNew) byId("detail").scrollTop = 0;
}
