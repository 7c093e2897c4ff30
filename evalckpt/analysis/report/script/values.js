// Draws the nodes that nodes.py describes.
import { element, withKey, withProperties } from "./dom.js";
import { formatCount } from "./formats.js";

const LONGEST_AT_ONCE = 200_000; // A browser takes seconds to lay out more.
const FOLDED = ["reasoning", "other"];
const shownInFull = new Set(); // the long texts that the reader has asked for

function textBlock(tag, text) {
  const block = withProperties(element(tag, tag === "pre" ? "" : "text"), { dir: "auto" });
  if (text.length <= LONGEST_AT_ONCE || shownInFull.has(text))
    return withProperties(block, { textContent: text });
  const more = `Show all ${formatCount(text.length)} characters`;
  const button = withProperties(element("button", "", more), {
    onclick: () => {
      shownInFull.add(text);
      button.parentElement.replaceChildren(text);
    },
  });
  block.append(
    text.slice(0, 20_000),
    "\n",
    withKey(button, text.length),
    "\n",
    text.slice(-20_000),
  );
  return block;
}

function markdown(html) {
  const block = element("div", "markdown");
  block.innerHTML = html; // markup.py has escaped the text, and added only its own tags.
  for (const part of block.querySelectorAll("p, ul, ol, table, blockquote, h1, h2, h3, h4")) {
    part.dir = "auto";
  }
  return block;
}

function picture(found) {
  if (!found) return element("div", "omission", "This image was left out to save space.");
  const image = withProperties(element("img"), { src: found.source, alt: "an image" });
  return element("div", "", image, found.isShrunk && element("div", "faint", "made smaller"));
}

export function box(kind, heading, note, ...content) {
  const isFolded = FOLDED.includes(kind);
  const title = element(isFolded ? "summary" : "div", "", element("bdi", "", heading));
  if (note) title.append(" ", element("span", "faint", note));
  return element(isFolded ? "details" : "div", `box ${kind}`, title, ...content);
}

// `view` has the report, and says whether to show Markdown as its exact text.
export function drawNode(node, view) {
  if (typeof node === "string") return textBlock("div", node);
  if ("text" in node && view.isExact) return textBlock("pre", node.text);
  if ("html" in node) return markdown(node.html);
  if ("code" in node) return textBlock("pre", node.code);
  if ("image" in node) return picture(view.picture(node.image));
  if ("box" in node) return box(node.kind, node.box, node.note, drawNode(node.of, view));
  const block = element(node.items ? "div" : "dl");
  for (const item of node.items ?? []) block.append(drawNode(item, view));
  for (const [name, member] of node.fields ?? []) {
    block.append(element("dt", "", name), element("dd", "", drawNode(member, view)));
  }
  return block;
}

export function errorBox(heading, error, view) {
  const trace = error.trace && drawNode(error.trace, view);
  return box("error", heading, "", textBlock("div", error.line), trace);
}
