// Reads the data of one run or comparison from the compressed blocks in the page.
import { byId } from "./dom.js";

const KEPT_BLOCKS = 64;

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

  picture(number) {
    const block = byId(`${this.id}-image-${number}`);
    if (!block) return null;
    const source = `data:image/${block.dataset.kind};base64,${block.textContent}`;
    return { source, isShrunk: "shrunk" in block.dataset };
  }
}

let openReport = { id: null };

// Only one report is in memory at a time.
export function reportOf(id) {
  if (openReport.id !== id) {
    openReport = { id, report: unpacked(`${id}-index`).then((index) => new Report(id, index)) };
  }
  return openReport.report;
}
