// Creates elements and formats numbers. Strings become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children) if (child || child === 0) node.append(child);
  return node;
}

export const withProperties = (node, properties) => Object.assign(node, properties);

export const formatCount = (number) => number.toLocaleString("en");

// Rounds for display, but never so that a fraction looks like a whole number.
export function formatValue(value) {
  if (value === null || value === undefined) return "n/a";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Math.abs(value) >= 1e15) return String(value);
  const digits =
    Math.abs(value) >= 100 ? { maximumFractionDigits: 2 } : { maximumSignificantDigits: 5 };
  const text = value.toLocaleString("en", digits);
  return Number.isInteger(value) || text.includes(".") ? text : String(value);
}

export function setOptions(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  select.value = options.some(([value]) => value === chosen) ? chosen : "";
}

export const sideName = (report, side) => (report.paths.length > 1 ? "ab"[side] : "");
