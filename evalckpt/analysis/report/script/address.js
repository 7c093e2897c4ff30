// The page's whole state is in the URL's hash, so Reload, Back and Forward need no code.

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// The current URL with some parameters changed. `null` or "" removes one, but `key` may be "".
export function addressWith(changes) {
  const pairs = Object.entries({ ...here(), ...changes });
  const kept = pairs.filter(([name, value]) => value !== null && (value !== "" || name === "key"));
  return `#${new URLSearchParams(kept)}`;
}

// With `replaces` the history gains no entry, so Back does not stop at each typed letter.
export function go(changes, replaces = false) {
  const address = addressWith(changes);
  if (address === (location.hash || "#")) return;
  if (replaces) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  window.dispatchEvent(new PopStateEvent("popstate"));
}
