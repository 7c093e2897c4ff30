// The example that is open.
import { go } from "./address.js";
import { byId, counted, element, sideName, spelled, withProperties } from "./dom.js";
import { repeatToShow, tone } from "./list.js";
import { markIn } from "./search.js";
import { drawn, errorBox } from "./values.js";

const section = (title, ...parts) =>
  parts.some(Boolean) ? [element("h3", "", title), ...parts] : [];

function judgement({ name, value, why, error }, view) {
  if (error) return errorBox(`the scorer ${name} failed`, error, view);
  const look = tone(view.book, name, value);
  const chip = element(
    "span",
    `chip ${look}`,
    `${name}: ${spelled(look ? Boolean(value) : value)}`,
  );
  return element("div", why ? "judgement" : "judgement alone", chip, why && drawn(why, view));
}

const quoted = (word) =>
  /^[\w./@=,:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

function wholeText(view, side, repeat) {
  const [path, key] = [view.book.paths[side], view.book.keys[view.row]].map(quoted);
  const command = `evalckpt show --json${repeat ? ` --repeat ${repeat}` : ""} -- ${path} ${key}`;
  return section("Where to get all of it", element("pre", "", command));
}

function result(one, side, target, view) {
  const part = (node) => node !== undefined && drawn(node, view);
  const verdicts = (one.verdicts ?? []).map((verdict) => judgement(verdict, view));
  const wanted =
    target && element("div", "text", element("span", "faint", `${target[0]}: `), target[1]);
  const facts = [one.status, one.cost, one.is_cut_off && "cut off by the token limit"];
  const isBad = one.error || one.is_cut_off || one.status === "damaged";
  return [
    element("p", isBad ? "bad" : "faint", facts.filter(Boolean).join(" · ")),
    ...section("Scores", verdicts.length > 0 && wanted, ...verdicts),
    ...section(one.status === "done" ? "Steps" : "How far it got", part(one.steps)),
    ...section("Output", part(one.output)),
    one.error && errorBox("the task failed", one.error, view),
    ...section("Steps of the scorers", part(one.judging)),
    ...section("Metadata", part(one.metadata)),
    ...(view.book.is_cut ? wholeText(view, side, one.repeat) : []),
  ];
}

function repeatButtons(repeats, chosen, view) {
  const button = (one) => {
    const first = one.verdicts?.[0];
    const look = one.error ? "bad" : first ? tone(view.book, first.name, first.value) : "";
    const sign = { good: " ✓", bad: " ✗" }[look] ?? "";
    const made = element("button", one === chosen ? "" : look, `repeat ${one.repeat ?? 0}${sign}`);
    made.setAttribute("aria-pressed", one === chosen);
    return withProperties(made, { onclick: () => go({ repeat: String(one.repeat ?? 0) }) });
  };
  return repeats.length > 1 && element("div", "repeats", ...repeats.map(button));
}

function sidePanel(example, side, state, view) {
  const [repeats, letter] = [example.sides[side], sideName(view.book, side)];
  const title = letter && element("p", `run ${letter}`, `${letter}: ${view.book.paths[side]}`);
  const one =
    repeats.find(({ repeat }) => String(repeat ?? 0) === state.repeat) ??
    repeatToShow(view.book, repeats);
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
    node === null ? element("p", "faint", "not saved yet") : drawn(node, view);
  if (example.inputs.length === 1) return section("Input", input(example.inputs[0]));
  const both = example.inputs.map((node, n) =>
    element("div", "", ...section(`Input in ${"ab"[n]}`, input(node))),
  );
  return [
    element("p", "omission", "This example was edited between the runs."),
    element("div", "sides", ...both),
  ];
}

// `row` is -1, and `example` null, for a key that the page does not have.
export function showExample(book, row, example, rows, state, words) {
  const view = { book, row, isExact: Boolean(state.exact) };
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
    textContent: row < 0 ? state.key : book.label(row),
    title: state.key,
  });
  byId("place").textContent = place < 0 ? "" : `${counted(place + 1)} of ${counted(rows.length)}`;
  byId("exact").setAttribute("aria-pressed", view.isExact);
  byId("earlier").disabled = place <= 0;
  byId("later").disabled = place + 1 >= rows.length;
  byId("detail").replaceChildren(markIn(element("div", "", ...parts), words));
  if (isNew) byId("detail").scrollTop = 0;
}
