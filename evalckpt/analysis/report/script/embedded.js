// The source of an exported report, which answers from the blocks in the file.
// main.js says what a source is.
import { facetOf, filtersOf, matches, ordersOf, valuesOf } from "./filters.js";
import { PAGE_SIZE } from "./list.js";
import { start } from "./main.js";
import { pictureOf, reportOf } from "./reports.js";

async function describeEmbedded(run) {
  const report = await reportOf(run);
  if (!report) return null;
  const { paths, is_cut, scores } = report;
  const facets = report.facets.map(({ name }) => name);
  return { paths, is_cut, scores, filters: filtersOf(report), orders: ordersOf(report), facets };
}

async function embeddedPage(state) {
  const report = await reportOf(state.run ?? "");
  const rows = await matches(report, state);
  const row = report.keys.indexOf(state.key);
  const place = rows.indexOf(row);
  const asked = place < 0 ? (Number(state.page) || 1) - 1 : place / PAGE_SIZE;
  const first = PAGE_SIZE * Math.max(0, Math.floor(Math.min(asked, (rows.length - 1) / PAGE_SIZE)));
  const read = async (one) => ({
    key: report.keys[one],
    label: report.label(one),
    example: await report.example(one),
  });
  const neighbour = (change) => (place < 0 ? null : (report.keys[rows[place + change]] ?? null));
  const found = row < 0 ? { key: state.key, label: state.key, example: null } : await read(row);
  const around = { place: place < 0 ? null : place, previous: neighbour(-1), next: neighbour(1) };
  const facet = facetOf(report, state);
  setTimeout(() => report.texts().catch(() => {}), 300); // so that the first search need not wait
  return {
    total: rows.length,
    start: first,
    rows: await Promise.all(rows.slice(first, first + PAGE_SIZE).map(read)),
    breakdown: facet?.table ?? null,
    values: facet ? valuesOf(facet) : [],
    opened: "key" in state ? { ...found, ...around } : null,
  };
}

start({ describe: describeEmbedded, page: embeddedPage, picture: pictureOf });
