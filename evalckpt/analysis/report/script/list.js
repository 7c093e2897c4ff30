// Draws one page of the list of examples.
import { addressWith, kindAndScore } from "./address.js";
import { byId, element, withKey, withProperties } from "./dom.js";
import { countOf, formatCount, sideName } from "./formats.js";
import { patch } from "./patch.js";
import { NO_REPEAT, repeatToShow } from "./repeats.js";
import { chips } from "./scores.js";
import { allText, anyOf, highlight, textOf, wordsOf } from "./search.js";

export const PAGE_SIZE = 50;
const PREVIEW_START = 110;
const PREVIEW_END = 70;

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

const hasImage = (node) =>
  node?.image !== undefined ||
  (node?.items ?? node?.fields?.map(([, member]) => member) ?? (node?.of ? [node.of] : [])).some(
    hasImage,
  );

function preview(className, text, words, node) {
  const shown = (hasImage(node) ? "(image) " : "") + shortened(text, words);
  return withProperties(element("div", `preview ${className}`, shown), { dir: "auto" });
}

// Keeps only the start of the input, where the question usually is.
function inputText(key, node) {
  const texts = node?.fields?.map(([, member]) => textOf(member)) ?? [textOf(node)];
  const shown = texts.filter((text) => text && (texts.length === 1 || text !== key));
  const whole = shown.join(" · ");
  return whole.length > PREVIEW_START + PREVIEW_END
    ? `${wholeWords(whole.slice(0, PREVIEW_START + PREVIEW_END))} …`
    : whole;
}

function outputOf(one, words) {
  if (!one) return element("div", "faint", "not in this run");
  if (one.error) return preview(one.status === "failed" ? "bad" : "b", one.error.line, words);
  if (one.status === "pending" && one.steps) {
    return preview("faint", `so far: ${textOf(one.steps.items?.at(-1) ?? one.steps)}`, words);
  }
  const last = one.output?.items?.at(-1) ?? one.output; // after any reasoning or earlier turns
  return preview("", textOf(last) || textOf(one.output), words, one.output);
}

// The time or the cost of all the repeats, if the list is sorted by it.
function amountChip(report, repeats, state) {
  const [, score, name] = kindAndScore(report, 0, state.sort);
  if (score || !["seconds", "cost"].includes(name)) return null;
  const sum = repeats.reduce((total, one) => total + (one.amounts?.[name] ?? 0), 0);
  const figure = sum.toLocaleString("en", { maximumSignificantDigits: sum < 100 ? 3 : 6 });
  const words = name === "cost" ? `$${figure}` : `${figure} s`;
  return element("span", "chip amount", repeats.length > 1 ? `${words} in all` : words);
}

function tableRow(report, { key, label, example }, state, words) {
  const href = addressWith({ ...NO_REPEAT, key });
  const link = withProperties(element("a", "", label), { href, dir: "auto" });
  const input = example.inputs.at(-1);
  const edited = example.inputs.length > 1 && element("span", "chip b", "edited");
  const cells = [
    element("td", "", link),
    element("td", "input", edited, preview("", inputText(key, input), [], input)),
    ...example.sides.flatMap((repeats, side) => {
      const scores = element(
        "div",
        "",
        amountChip(report, repeats, state),
        ...chips(report, repeats),
      );
      const output = outputOf(repeatToShow(report, repeats, side, state), words);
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
  if (key === state.key) line.setAttribute("aria-current", "true");
  return withKey(line, key);
}

export function showList(report, { rows, start, total, progress }, state) {
  const titles =
    report.paths.length > 1
      ? report.paths.map((path, n) => `${"ab"[n]}: ${path}`)
      : ["scores", "output"];
  const headings = ["key", "input", ...titles].map((title) =>
    element("th", title === "scores" ? title : "", title),
  );
  const width = Math.min(22, Math.max(3, ...rows.map((row) => row.label.length)));
  const words = wordsOf(state.q);
  byId("examples").style.setProperty("--key-width", `${width + 4}ch`);
  patch(document.querySelector("#examples thead tr"), headings);
  patch(
    byId("examples").tBodies[0],
    rows.map((row) => tableRow(report, row, state, words)),
  );
  const range = `${formatCount(start + 1)} to ${formatCount(start + rows.length)}`;
  const none = progress ? "Nothing found so far" : "Nothing matches";
  patch(byId("count"), [
    rows.length ? `${range} of ${countOf(total, "example")}` : none,
    progress && element("span", "faint", ` ${progress}`),
  ]);
  // Not `disabled`, which would take the focus from a button that was just pressed.
  byId("previous").ariaDisabled = start === 0;
  byId("next").ariaDisabled = byId("more").hidden = start + PAGE_SIZE >= total;
}
