// Reads the data of one run or comparison from the compressed blocks in the page.
import { byId } from "./dom.js";
import { allText } from "./search.js";

const KEPT_BLOCKS = 64;
const BLOCKS_AT_ONCE = 4;

async function unpacked(id) {
  const text = byId(id).textContent;
  const bytes =
    Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

class Report {
  constructor(id, index) {
    Object.assign(this, index, { id, labels: new Map(index.labels), blocks: new Map() });
    this.rows = this.keys.map((_, row) => row);
  }

  label(row) {
    return this.labels.get(row) ?? this.keys[row];
  }

  readBlock(number) {
    return unpacked(`${this.id}-${number}`);
  }

  async example(row) {
    const number = this.starts.findLastIndex((start) => start <= row);
    if (!this.blocks.has(number)) {
      if (this.blocks.size >= KEPT_BLOCKS) this.blocks.delete(this.blocks.keys().next().value);
      this.blocks.set(number, this.readBlock(number));
    }
    return (await this.blocks.get(number))[row - this.starts[number]];
  }

  async readTexts() {
    const texts = [];
    for (let first = 0; first < this.starts.length; first += BLOCKS_AT_ONCE) {
      const numbers = this.starts.slice(first, first + BLOCKS_AT_ONCE).map((_, n) => first + n);
      for (const block of await Promise.all(numbers.map((number) => this.readBlock(number)))) {
        for (const example of block) texts.push(`${this.keys[texts.length]}\n${allText(example)}`);
      }
    }
    return texts;
  }

  // Each example's searchable text. It is read once, a few blocks at a time, to stay responsive.
  texts() {
    this.allTexts ??= this.readTexts();
    return this.allTexts;
  }
}

const blocksId = (run) =>
  [...document.querySelectorAll("header.report")].find(({ dataset }) => dataset.name === run)
    ?.dataset.id;

export function pictureOf(run, number) {
  const block = byId(`${blocksId(run)}-image-${number}`);
  if (!block) return null;
  const source = `data:image/${block.dataset.kind};base64,${block.textContent}`;
  return { source, isShrunk: "shrunk" in block.dataset };
}

let openReport = { id: null };

// Only one report is in memory at a time.
export function reportOf(run) {
  const id = blocksId(run);
  if (!id) return null;
  if (openReport.id !== id) {
    openReport = { id, report: unpacked(`${id}-index`).then((index) => new Report(id, index)) };
  }
  return openReport.report;
}
