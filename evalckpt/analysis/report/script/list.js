// Draws the controls, the breakdown table and one page of the list of examples.
import { addressWith, go } from "./address.js";
import {
  byId,
  element,
  formatCount,
  formatValue,
  setOptions,
  sideName,
  withProperties,
} from "./dom.js";
import { facetOf, filtersOf, ordersOf, valuesOf } from "./filters.js";
import { allText, anyOf, highlight, textOf } from "./search.js";

export const PAGE_SIZE = 50;
const PREVIEW_START = 110;
const PREVIEW_END = 70;

function breakdown(facet, state) {
  const values = valuesOf(facet);
  const line = (cells, number) => {
    const [first, ...rest] = cells;
    const isChosen = values[number - 1] === state.is;
    const href = addressWith({ is: isChosen ? null : values[number - 1], page: null, key: null });
    const name = number ? withProperties(element("a", "", first || "(empty)"), { href }) : first;
    const shown = [isChosen ? element("b", "", name) : name, ...rest];
    return element("tr", "", ...shown.map((cell) => element(number ? "td" : "th", "", cell)));
  };
  return element("table", "", ...facet.table.map(line));
}

export function showControls(report, state) {
  const named = (some) => some.map(({ name, label }) => [name, label]);
  const facet = facetOf(report, state);
  const fields = report.facets.map(({ name }) => [name, `by ${name}`]);
  const values = facet ? valuesOf(facet).map((value) => [value, value.slice(1) || "(empty)"]) : [];
  setOptions(byId("show"), [["", "all examples"], ...named(filtersOf(report))], state.show);
  setOptions(
    byId("sort"),
    [["", "in the dataset's order"], ...named(ordersOf(report))],
    state.sort,
  );
  setOptions(byId("by"), [["", "break down by…"], ...fields], state.by);
  setOptions(byId("is"), [["", "any value"], ...values], state.is);
  for (const [id, name] of Object.entries({ search: "q", least: "least", most: "most" })) {
    if (byId(id).value !== (state[name] ?? "")) byId(id).value = state[name] ?? "";
  }
  byId("by").hidden = !fields.length;
  byId("is").hidden = !facet;
  byId("range").hidden = !byId("show").value.startsWith("range:");
  byId("clear").hidden = !(state.q || state.show || state.is || state.sort);
  byId("clear").href = `#${new URLSearchParams(state.run ? { run: state.run } : {})}`;
  byId("breakdown").replaceChildren(...(facet ? [breakdown(facet, state)] : []));
}

const wholeWords = (start) => start.replace(/\s\S{0,15}$/, "");

// Keeps the text around a search match, or else both ends, since the answer is at the end.
function shortened(whole, words) {
  const any = anyOf(words);
  const found = any ? whole.search(any) : -1;
  const tidy = (text) => text.replace(/\s+/g, " ");
  if (whole.length <= PREVIEW_START + PREVIEW_END + 20) return tidy(whole);
  const end = whole.slice(-PREVIEW_END).replace(/^\S{0,15}\s/, "");
  if (found < PREVIEW_START - 30)
    return tidy(`${wholeWords(whole.slice(0, PREVIEW_START))} … ${end}`);
  return tidy(
    `… ${whole.slice(found - 50, found + PREVIEW_START)}${found + PREVIEW_START < whole.length ? " …" : ""}`,
  );
}

const hasImage = (node) => JSON.stringify(node ?? "").includes('{"image":');

function preview(className, text, words, node) {
  const shown = (hasImage(node) ? "(image) " : "") + shortened(text, words);
  return withProperties(element("div", `preview ${className}`, shown), { dir: "auto" });
}

// Keeps only the start of the input, where the question usually is.
function inputText(report, row, node) {
  const texts = node?.fields?.map(([, member]) => textOf(member)) ?? [textOf(node)];
  const shown = texts.filter((text) => text && (texts.length === 1 || text !== report.keys[row]));
  const whole = shown.join(" · ");
  return whole.length > PREVIEW_START + PREVIEW_END
    ? `${wholeWords(whole.slice(0, PREVIEW_START + PREVIEW_END))} …`
    : whole;
}

// The CSS class for a yes/no score's value: "good" or "bad". Other scores have none.
export function tone(report, name, value) {
  const score = report.scores.find((one) => one.name === name);
  if (!score?.is_share || value === null || value === undefined) return "";
  return Boolean(value) === score.is_lower_better ? "bad" : "good";
}

function scoreChip(report, score, repeats) {
  const verdicts = repeats.flatMap((one) => one.verdicts ?? []);
  const values = verdicts.filter(
    ({ name, value }) => name === score.name && (value ?? null) !== null,
  );
  if (!values.length) return null;
  const sum = values.reduce((total, { value }) => total + value, 0);
  const isSplit = score.is_share && sum > 0 && sum < values.length;
  const share = values.length > 1 ? `${sum} of ${values.length}` : formatValue(sum > 0);
  const words = score.is_share ? share : formatValue(sum / values.length);
  return element(
    "span",
    `chip ${isSplit ? "" : tone(report, score.name, sum)}`,
    `${score.name} ${words}`,
  );
}

function chips(report, repeats) {
  const problems = repeats.flatMap((one) => [
    ...(one.status === "done" ? [] : [one.status]),
    ...(one.is_cut_off ? ["cut off"] : []),
    ...(one.outage ? ["outage"] : []),
    ...(one.verdicts ?? []).filter(({ error }) => error).map(({ name }) => `${name} failed`),
  ]);
  const chip = (words) => element("span", words === "pending" ? "chip" : "chip bad", words);
  const scores = report.scores.map((score) => scoreChip(report, score, repeats));
  return element("div", "", ...[...new Set(problems)].map(chip), ...scores);
}

// Prefers a repeat that went wrong, since a reader most likely wants that one.
export function repeatToShow(report, repeats) {
  const isBad = ({ name, value, error }) => error || tone(report, name, value) === "bad";
  return repeats.find((one) => one.error || one.verdicts?.some(isBad)) ?? repeats[0];
}

function outputOf(report, repeats, words) {
  const one = repeatToShow(report, repeats);
  if (!one) return element("div", "faint", "not in this run");
  if (one.error) return preview("bad", one.error.line, words);
  const last = one.output?.items?.at(-1) ?? one.output; // after any reasoning or earlier turns
  return preview("", textOf(last) || textOf(one.output), words, one.output);
}

function tableRow(report, row, example, words) {
  const href = addressWith({ key: report.keys[row], repeat: null });
  const link = withProperties(element("a", "", report.label(row) || '""'), { href, dir: "auto" });
  const input = example.inputs.at(-1);
  const edited = example.inputs.length > 1 && element("span", "chip b", "edited");
  const cells = [
    element("td", "", link),
    element("td", "input", edited, preview("", inputText(report, row, input), [], input)),
    ...example.sides.flatMap((repeats, side) => {
      const [scores, output] = [chips(report, repeats), outputOf(report, repeats, words)];
      const letter = sideName(report, side);
      if (letter) scores.prepend(element("span", `chip ${letter}`, letter));
      return letter
        ? [element("td", "", scores, output)]
        : [element("td", "", scores), element("td", "", output)];
    }),
  ];
  const line = highlight(element("tr", "", ...cells), words);
  if (words.length && !line.querySelector("mark")) {
    cells.at(-1).append(highlight(preview("faint", allText(example), words), words));
  }
  line.dataset.row = row;
  line.onclick = (event) =>
    event.target.closest("a") || go({ key: report.keys[row], repeat: null });
  return line;
}

export function showList(report, rows, start, examples, words) {
  const page = rows.slice(start, start + PAGE_SIZE);
  const titles =
    report.paths.length > 1
      ? report.paths.map((path, n) => `${"ab"[n]}: ${path}`)
      : ["scores", "output"];
  const headings = ["key", "input", ...titles].map((title) =>
    element("th", title === "scores" ? title : "", title),
  );
  const width = Math.min(22, Math.max(3, ...page.map((row) => report.label(row).length)));
  byId("examples").style.setProperty("--key-width", `${width + 4}ch`);
  document.querySelector("#examples thead tr").replaceChildren(...headings);
  const lines = page.map((row, number) => tableRow(report, row, examples[number], words));
  document.querySelector("#examples tbody").replaceChildren(...lines);
  const [first, last, all] = [start + 1, start + page.length, rows.length].map(formatCount);
  byId("count").textContent = page.length ? `${first} to ${last} of ${all}` : "Nothing matches";
  byId("previous").disabled = start === 0;
  byId("next").disabled = byId("more").hidden = start + PAGE_SIZE >= rows.length;
}
