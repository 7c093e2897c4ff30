// Finds words in examples, and highlights them.

const LOOKALIKES = ["'‘’‚‛′ʼ`´", '"“”„‟″«»', "-‐‑‒–—−"];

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

export function repeatText(one) {
  const parts = [one.output, one.steps, one.judging, one.metadata].map(textOf);
  parts.push(errorText(one.error));
  for (const { why, error, note } of one.verdicts ?? []) {
    parts.push(textOf(why), errorText(error), textOf(note));
  }
  return parts.join("\n");
}

export const allText = (example) =>
  [...example.inputs.map(textOf), ...example.sides.flat().map(repeatText)].join("\n");

// The text nodes under `root`, in groups. Those of one styled text are read as one.
function textGroups(root) {
  const [walker, groups] = [document.createTreeWalker(root, NodeFilter.SHOW_TEXT), new Map()];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement.closest("h3, dt, button, .chip")) continue;
    const whole = node.parentElement.closest(".markdown") ?? node;
    if (!groups.has(whole)) groups.set(whole, []);
    groups.get(whole).push(node);
  }
  return groups.values();
}

// Marks the part of each match that lies in each node. Going backwards keeps the offsets valid.
function markMatches(nodes, regex) {
  const text = nodes.map((node) => node.data).join("");
  const found = [...text.matchAll(regex)].slice(0, 500).reverse();
  let nodeEnd = text.length;
  for (const node of nodes.toReversed()) {
    const nodeStart = nodeEnd - node.length;
    for (const match of found) {
      const start = Math.max(match.index, nodeStart);
      const end = Math.min(match.index + match[0].length, nodeEnd);
      if (start >= end) continue;
      const range = new Range();
      range.setStart(node, start - nodeStart);
      range.setEnd(node, end - nodeStart);
      range.surroundContents(document.createElement("mark"));
    }
    nodeEnd = nodeStart;
  }
}

export function highlight(root, words) {
  const any = anyOf(words);
  if (!any) return root;
  for (const nodes of textGroups(root)) markMatches(nodes, any);
  for (const folded of root.querySelectorAll("details:has(mark)")) folded.open = true;
  return root;
}
