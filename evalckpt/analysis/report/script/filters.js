// Which examples an address asks for, and in which order.
import { counted, sideName } from "./dom.js";
import { textsOf, wordsOf } from "./search.js";

// Each score of each run.
function columnsOf(book) {
  return book.scores.flatMap((score) =>
    score.values.map((values, side) => {
      const letter = sideName(book, side);
      const name = letter ? `${score.name} (${letter})` : score.name;
      return { name, values, isShare: score.is_share };
    }),
  );
}

function isInRange(value, { least, most }) {
  return (
    value !== null && !(value < Number.parseFloat(least)) && !(value > Number.parseFloat(most))
  );
}

function makeFilters(book) {
  const filters = book.selections.map(({ name, label, rows }) => ({
    name,
    label: `${label} (${counted(rows.length)})`,
    rows: () => rows,
  }));
  for (const { name, values, isShare } of columnsOf(book)) {
    const add = (word, label, test) => {
      const rows = (state) => book.rows.filter((row) => test(values[row], state));
      filters.push({ name: `${word}:${name}`, label: `${name}: ${label}`, rows });
    };
    if (isShare) {
      // With repeats, one such repeat is enough.
      add("no", "no", (value) => value !== null && value < 1);
      add("yes", "yes", (value) => value > 0);
    } else add("range", "in a range", isInRange);
    if (values.includes(null)) add("none", "no score", (value) => value === null);
  }
  return filters;
}

function makeOrders(book) {
  const changes = book.scores.flatMap(({ name, values: [a, b] }) => {
    const change = (value, row) => (value === null || b[row] === null ? null : b[row] - value);
    return b ? [{ name: `change in ${name}`, values: a.map(change) }] : [];
  });
  const columns = [...columnsOf(book), ...changes, ...book.amounts];
  return [...columns, { name: "key", values: book.keys }].flatMap(({ name, values }) => [
    { name: `up:${name}`, label: `${name}, lowest first`, values, direction: 1 },
    { name: `down:${name}`, label: `${name}, highest first`, values, direction: -1 },
  ]);
}

export function filtersOf(book) {
  book.filters ??= makeFilters(book);
  return book.filters;
}

export function ordersOf(book) {
  book.orders ??= makeOrders(book);
  return book.orders;
}

function sorted(rows, { values, direction }) {
  const { compare } = new Intl.Collator("en", { numeric: true });
  return rows.toSorted((a, b) => {
    const [x, y] = [values[a], values[b]];
    if (x === null || y === null) return (x === null) - (y === null);
    return direction * (typeof x === "string" ? compare(x, y) : x - y);
  });
}

export const facetOf = (book, state) => book.facets.find(({ name }) => name === state.by);

// A value is named in an address with a mark before it, since it may be empty.
export const valuesOf = (facet) => facet.table.slice(1).map(([value]) => `:${value}`);

export async function matches(book, state) {
  let rows =
    filtersOf(book)
      .find(({ name }) => name === state.show)
      ?.rows(state) ?? book.rows;
  const facet = facetOf(book, state);
  const group = facet?.rows[valuesOf(facet).indexOf(state.is)];
  if (group) {
    const members = new Set(group);
    rows = rows.filter((row) => members.has(row));
  }
  const words = wordsOf(state.q);
  if (words.length) {
    const texts = await textsOf(book);
    rows = rows.filter((row) => words.every((word) => word.test(texts[row])));
  }
  const order = ordersOf(book).find(({ name }) => name === state.sort);
  return order ? sorted(rows, order) : rows;
}
