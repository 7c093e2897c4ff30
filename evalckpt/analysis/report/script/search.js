// Finds words in examples, and highlights them.

const LOOKALIKES = ["'‘’‚‛′ʼ`´", '"“”„‟″«»', "-‐‑‒–—−"];
const BLOCKS_AT_ONCE = 4;

function pattern(word) {
  return Array.from(word, (char) => {
    const alike = LOOKALIKES.find((chars) => chars.includes(char));
    return alike ? `[${alike}]` : char.replace(/[\\^$.*+?()[\]{}|/]/, "\\$&");
  }).join("");
}

export const wordsOf = (query = "") =>
  query.split(/\s+/).flatMap((word) => (word ? [new RegExp(pattern(word), "i")] : []));

export const anyOf = (words) =>
  words.length ? new RegExp(words.map((word) => word.source).join("|"), "gi") : null;

// A node's text, without the names of its fields.
export function textOf(node) {
  if (!node || typeof node === "string") return node ?? "";
  if (node.fields) return node.fields.map(([, member]) => textOf(member)).join("\n");
  if (node.items) return node.items.map(textOf).join("\n");
  if (node.box) return `${node.kind === "call" ? `${node.box} ` : ""}${textOf(node.of)}`;
  return node.text ?? node.code ?? "";
}

const errorText = (error) => (error ? `${error.line}\n${textOf(error.trace)}` : "");

export function allText(example) {
  const parts = example.inputs.map(textOf);
  for (const one of example.sides.flat()) {
    parts.push(...[one.output, one.steps, one.judging, one.metadata].map(textOf));
    parts.push(errorText(one.error));
    for (const verdict of one.verdicts ?? []) {
      parts.push(textOf(verdict.why), errorText(verdict.error));
    }
  }
  return parts.join("\n");
}

async function readTexts(report) {
  const texts = [];
  for (let first = 0; first < report.starts.length; first += BLOCKS_AT_ONCE) {
    const numbers = report.starts.slice(first, first + BLOCKS_AT_ONCE).map((_, n) => first + n);
    for (const block of await Promise.all(numbers.map((number) => report.readBlock(number)))) {
      for (const example of block) texts.push(`${report.keys[texts.length]}\n${allText(example)}`);
    }
  }
  return texts;
}

// Each example's searchable text. It is read once, a few blocks at a time, to stay responsive.
export function textsOf(report) {
  report.texts ??= readTexts(report);
  return report.texts;
}

export function highlight(root, words) {
  const any = anyOf(words);
  if (!any) return root;
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes) {
    if (node.parentElement.closest("h3, dt, button, .chip")) continue;
    for (const match of [...node.data.matchAll(any)].slice(0, 500).reverse()) {
      const range = new Range();
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      range.surroundContents(document.createElement("mark"));
    }
  }
  for (const folded of root.querySelectorAll("details:has(mark)")) folded.open = true;
  return root;
}
