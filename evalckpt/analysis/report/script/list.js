// The controls, the breakdown and one page of the list.
import { addressWith, go } from "./address.js";
import { byId, counted, element, setOptions, sideName, spelled, withProperties } from "./dom.js";
import { facetOf, filtersOf, ordersOf, valuesOf } from "./filters.js";
import { allText, anyOf, markIn, textOf } from "./search.js";

export const PAGE = 50;
const START = 110;
const END = 70;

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

export function showControls(book, state) {
  const named = (some) => some.map(({ name, label }) => [name, label]);
  const facet = facetOf(book, state);
  const fields = book.facets.map(({ name }) => [name, `by ${name}`]);
  const values = facet ? valuesOf(facet).map((value) => [value, value.slice(1) || "(empty)"]) : [];
  setOptions(byId("show"), [["", "all examples"], ...named(filtersOf(book))], state.show);
  setOptions(byId("sort"), [["", "in the dataset's order"], ...named(ordersOf(book))], state.sort);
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

// Both ends, since an answer stands at the end, or else the place that was searched for.
function shortened(whole, words) {
  const any = anyOf(words);
  const found = any ? whole.search(any) : -1;
  const tidy = (text) => text.replace(/\s+/g, " ");
  if (whole.length <= START + END + 20) return tidy(whole);
  const end = whole.slice(-END).replace(/^\S{0,15}\s/, "");
  if (found < START - 30) return tidy(`${wholeWords(whole.slice(0, START))} … ${end}`);
  return tidy(
    `… ${whole.slice(found - 50, found + START)}${found + START < whole.length ? " …" : ""}`,
  );
}

const hasImage = (node) => JSON.stringify(node ?? "").includes('{"image":');

function preview(className, text, words, node) {
  const shown = (hasImage(node) ? "(image) " : "") + shortened(text, words);
  return withProperties(element("div", `preview ${className}`, shown), { dir: "auto" });
}

// Only its start, which is where the question stands.
function inputText(book, row, node) {
  const texts = node?.fields?.map(([, member]) => textOf(member)) ?? [textOf(node)];
  const said = texts.filter((text) => text && (texts.length === 1 || text !== book.keys[row]));
  const whole = said.join(" · ");
  return whole.length > START + END ? `${wholeWords(whole.slice(0, START + END))} …` : whole;
}

export function tone(book, name, value) {
  const score = book.scores.find((one) => one.name === name);
  if (!score?.is_share || value === null || value === undefined) return "";
  return Boolean(value) === score.is_lower_better ? "bad" : "good";
}

function scoreChip(book, score, repeats) {
  const verdicts = repeats.flatMap((one) => one.verdicts ?? []);
  const values = verdicts.filter(
    ({ name, value }) => name === score.name && (value ?? null) !== null,
  );
  if (!values.length) return null;
  const sum = values.reduce((total, { value }) => total + value, 0);
  const isSplit = score.is_share && sum > 0 && sum < values.length;
  const share = values.length > 1 ? `${sum} of ${values.length}` : spelled(sum > 0);
  const words = score.is_share ? share : spelled(sum / values.length);
  return element(
    "span",
    `chip ${isSplit ? "" : tone(book, score.name, sum)}`,
    `${score.name} ${words}`,
  );
}

function chips(book, repeats) {
  const troubles = repeats.flatMap((one) => [
    ...(one.status === "done" ? [] : [one.status]),
    ...(one.is_cut_off ? ["cut off"] : []),
    ...(one.verdicts ?? []).filter(({ error }) => error).map(({ name }) => `${name} failed`),
  ]);
  const chip = (words) => element("span", words === "pending" ? "chip" : "chip bad", words);
  const scores = book.scores.map((score) => scoreChip(book, score, repeats));
  return element("div", "", ...[...new Set(troubles)].map(chip), ...scores);
}

// The repeat that a reader most likely came for: one that went wrong.
export function repeatToShow(book, repeats) {
  const isBad = ({ name, value, error }) => error || tone(book, name, value) === "bad";
  return repeats.find((one) => one.error || one.verdicts?.some(isBad)) ?? repeats[0];
}

function outputOf(book, repeats, words) {
  const one = repeatToShow(book, repeats);
  if (!one) return element("div", "faint", "not in this run");
  if (one.error) return preview("bad", one.error.line, words);
  const last = one.output?.items?.at(-1) ?? one.output; // after any reasoning or earlier turns
  return preview("", textOf(last) || textOf(one.output), words, one.output);
}

function tableRow(book, row, example, words) {
  const href = addressWith({ key: book.keys[row], repeat: null });
  const link = withProperties(element("a", "", book.label(row) || '""'), { href, dir: "auto" });
  const input = example.inputs.at(-1);
  const edited = example.inputs.length > 1 && element("span", "chip b", "edited");
  const cells = [
    element("td", "", link),
    element("td", "input", edited, preview("", inputText(book, row, input), [], input)),
    ...example.sides.flatMap((repeats, side) => {
      const [scores, output] = [chips(book, repeats), outputOf(book, repeats, words)];
      const letter = sideName(book, side);
      if (letter) scores.prepend(element("span", `chip ${letter}`, letter));
      return letter
        ? [element("td", "", scores, output)]
        : [element("td", "", scores), element("td", "", output)];
    }),
  ];
  const line = markIn(element("tr", "", ...cells), words);
  if (words.length && !line.querySelector("mark")) {
    cells.at(-1).append(markIn(preview("faint", allText(example), words), words));
  }
  line.dataset.row = row;
  line.onclick = (event) => event.target.closest("a") || go({ key: book.keys[row], repeat: null });
  return line;
}

export function showList(book, rows, start, examples, words) {
  const page = rows.slice(start, start + PAGE);
  const titles =
    book.paths.length > 1
      ? book.paths.map((path, n) => `${"ab"[n]}: ${path}`)
      : ["scores", "output"];
  const headings = ["key", "input", ...titles].map((title) =>
    element("th", title === "scores" ? title : "", title),
  );
  const width = Math.min(22, Math.max(3, ...page.map((row) => book.label(row).length)));
  byId("examples").style.setProperty("--key-width", `${width + 4}ch`);
  document.querySelector("#examples thead tr").replaceChildren(...headings);
  const lines = page.map((row, number) => tableRow(book, row, examples[number], words));
  document.querySelector("#examples tbody").replaceChildren(...lines);
  const [first, last, all] = [start + 1, start + page.length, rows.length].map(counted);
  byId("count").textContent = page.length ? `${first} to ${last} of ${all}` : "Nothing matches";
  byId("previous").disabled = start === 0;
  byId("next").disabled = byId("more").hidden = start + PAGE >= rows.length;
}
