// Filters and sorts the examples of an exported report as the URL asks.
import { isInRange, QUERY } from "./address.js";
import { sideName } from "./formats.js";
import { wordsOf } from "./search.js";

// One column for each score of each run.
function columnsOf(report) {
  return report.scores.flatMap((score) =>
    score.values.map((values, side) => {
      const letter = sideName(report, side);
      const name = letter ? `${score.name} (${letter})` : score.name;
      return { name, values, isShare: score.is_share };
    }),
  );
}

function makeFilters(report) {
  const filters = report.selections.map(({ name, label, rows }) => ({
    name,
    label,
    count: rows.length,
    rows: () => rows,
  }));
  for (const { name, values, isShare } of columnsOf(report)) {
    const add = (word, label, test) => {
      const rows = (state) => report.rows.filter((row) => test(values[row], state));
      filters.push({ name: `${word}:${name}`, label: `${name}: ${label}`, rows });
    };
    if (isShare) {
      // An example matches if any of its repeats does.
      add("no", "no", (value) => value !== null && value < 1);
      add("yes", "yes", (value) => value > 0);
    } else add("range", "in a range", isInRange);
    if (values.includes(null)) add("none", "no score", (value) => value === null);
  }
  return filters;
}

function makeOrders(report) {
  const changes = report.scores.flatMap(({ name, values: [a, b] }) => {
    const change = (value, row) => (value === null || b[row] === null ? null : b[row] - value);
    return b ? [{ name: `change in ${name}`, values: a.map(change) }] : [];
  });
  const columns = [...columnsOf(report), ...changes, ...report.amounts];
  return [...columns, { name: "key", values: report.keys }].flatMap(({ name, values }) => [
    { name: `up:${name}`, label: `${name}, lowest first`, values, direction: 1 },
    { name: `down:${name}`, label: `${name}, highest first`, values, direction: -1 },
  ]);
}

export function filtersOf(report) {
  report.filters ??= makeFilters(report);
  return report.filters;
}

export function ordersOf(report) {
  report.orders ??= makeOrders(report);
  return report.orders;
}

function sorted(rows, { values, direction }) {
  const { compare } = new Intl.Collator("en", { numeric: true });
  return rows.toSorted((a, b) => {
    const [x, y] = [values[a], values[b]];
    if (x === null || y === null) return (x === null) - (y === null);
    return direction * (typeof x === "string" ? compare(x, y) : x - y);
  });
}

export const facetOf = (report, state) => report.facets.find(({ name }) => name === state.by);

export const valuesOf = (facet) => facet.table.slice(1).map(([value]) => value);

async function findMatches(report, state) {
  let rows =
    filtersOf(report)
      .find(({ name }) => name === state.show)
      ?.rows(state) ?? report.rows;
  const facet = facetOf(report, state);
  const group = facet?.rows[valuesOf(facet).findIndex((value) => `:${value}` === state.is)];
  if (group) {
    const members = new Set(group);
    rows = rows.filter((row) => members.has(row));
  }
  const words = wordsOf(state.q);
  if (words.length) {
    const texts = await report.texts();
    rows = rows.filter((row) => words.every((word) => word.test(texts[row])));
  }
  const order = ordersOf(report).find(({ name }) => name === state.sort);
  return order ? sorted(rows, order) : rows;
}

// The rows that match, in order. The last answer is kept, since paging asks for it again.
export function matches(report, state) {
  const query = JSON.stringify(QUERY.map((name) => state[name]));
  if (report.matched?.query !== query) report.matched = { query, rows: findMatches(report, state) };
  return report.matched.rows;
}
