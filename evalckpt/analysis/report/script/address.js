// The page's whole state is in the URL's hash, so Reload, Back and Forward need no code.
import { sideName } from "./formats.js";

// The parameters that decide which examples are listed, and in what order.
export const QUERY = ["run", "q", "show", "least", "most", "by", "is", "sort"];

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// The URL with these parameters. No value or "" leaves one out, but `key` may be "".
export function addressOf(parameters) {
  const kept = Object.entries(parameters).filter(
    ([name, value]) => (value ?? null) !== null && (value !== "" || name === "key"),
  );
  return `#${new URLSearchParams(kept)}`;
}

// The current URL with some parameters changed.
export const addressWith = (changes) => addressOf({ ...here(), ...changes });

export const isSame = (a, b, names) => names.every((name) => a[name] === b[name]);

// With `replaces` the history gains no entry, so Back does not stop at each typed letter.
export function go(changes, replaces = false) {
  const address = addressWith(changes);
  if (address === (location.hash || "#")) return;
  if (replaces) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  window.dispatchEvent(new PopStateEvent("popstate"));
}

// Goes to another address altogether, but keeps the reader's choices of how to read and label.
export function follow(hash) {
  const { exact, score } = here();
  const cleared = Object.keys(here()).map((name) => [name, null]);
  const wanted = new URLSearchParams(hash.slice(1));
  go({ ...Object.fromEntries(cleared), exact, score, ...Object.fromEntries(wanted) });
}

export function isInRange(value, { least, most }) {
  return (
    value !== null && !(value < Number.parseFloat(least)) && !(value > Number.parseFloat(most))
  );
}

// Splits the name of a filter or an order, such as "no:correct (b)", into its kind and its score.
export function kindAndScore(report, side, text = "") {
  const [, kind, name] = text.match(/^([^:]*):?(.*)$/s);
  const names = (one) => [one, `${one} (${sideName(report, side)})`];
  return [kind, report.scores.find((one) => names(one.name).includes(name)), name];
}
