// Draws the search box, the menus and the breakdown table above the list.
import { addressOf, addressWith } from "./address.js";
import { byId, element, withKey, withProperties } from "./dom.js";
import { countOf } from "./formats.js";
import { setOptions } from "./menus.js";
import { patch } from "./patch.js";

export const TEXT_FIELDS = { search: "q", least: "least", most: "most" }; // id: URL parameter

// In the URL a value has ":" before it, since an empty parameter would be dropped.
const valueParameter = (value) => `:${value}`;

function breakdown({ breakdown: [headings, ...rows], values }, state) {
  const line = ([first, ...rest], number) => {
    const value = valueParameter(values[number]);
    const href = addressWith({ is: value === state.is ? null : value, page: null, key: null });
    const link = withProperties(element("a", "", first || "(empty)"), { href });
    const row = element("tr", "", ...[link, ...rest].map((cell) => element("td", "", cell)));
    if (value === state.is) row.setAttribute("aria-current", "true");
    return withKey(row, value);
  };
  const head = element("tr", "", ...headings.map((cell) => element("th", "", cell)));
  return element("table", "", head, ...rows.map(line));
}

// Scrolls the table alone, and not the page.
export function revealChosenValue() {
  const [table, row] = [byId("breakdown"), document.querySelector("#breakdown [aria-current]")];
  const offset = row ? row.offsetTop - table.scrollTop : 0;
  if (row && (offset < row.offsetHeight || offset > table.clientHeight - row.offsetHeight)) {
    table.scrollTop = row.offsetTop - table.clientHeight / 2;
  }
}

export function showControls(report, page, state) {
  const named = ({ name, label, count }) => [
    name,
    count === undefined || count === null ? label : `${label} (${countOf(count, "example")})`,
  ];
  const fields = report.facets.map((name) => [name, `by ${name}`]);
  const values = (page.values ?? []).map((value) => [valueParameter(value), value || "(empty)"]);
  setOptions(byId("show"), [["", "all examples"], ...report.filters.map(named)], state.show);
  setOptions(
    byId("sort"),
    [["", "in the dataset's order"], ...report.orders.map(named)],
    state.sort,
  );
  setOptions(byId("by"), [["", "break down by…"], ...fields], state.by);
  setOptions(byId("is"), [["", "any value"], ...values], state.is);
  for (const [id, name] of Object.entries(TEXT_FIELDS)) {
    if (byId(id).value !== (state[name] ?? "")) byId(id).value = state[name] ?? "";
  }
  byId("controls").hidden = Boolean(state.review);
  byId("by").hidden = !fields.length;
  byId("is").hidden = !page.breakdown;
  byId("range").hidden = !byId("show").value.startsWith("range:");
  byId("clear").hidden =
    Boolean(state.review) || !(state.q || state.show || state.is || state.sort);
  byId("clear").href = addressOf({ run: state.run });
  patch(byId("breakdown"), [page.breakdown && breakdown(page, state)]);
}
