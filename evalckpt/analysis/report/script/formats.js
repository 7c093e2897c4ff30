// Writes numbers, and the names of a comparison's sides, as text.

export const formatCount = (number) => number.toLocaleString("en");

export const countOf = (number, unit) => `${formatCount(number)} ${unit}${number === 1 ? "" : "s"}`;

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

export const sideName = (report, side) => (report.paths.length > 1 ? "ab"[side] : "");
