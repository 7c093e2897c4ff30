// All that the page shows is in its address, so Reload, Back and Forward need no code of their own.

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// A change to `null` takes a name out. Only a key may be empty.
export function addressWith(changes) {
  const pairs = Object.entries({ ...here(), ...changes });
  const kept = pairs.filter(([name, value]) => value !== null && (value !== "" || name === "key"));
  return `#${new URLSearchParams(kept)}`;
}

// With `replaces`, as for each letter that is typed, Back does not stop at the address before.
export function go(changes, replaces = false) {
  const address = addressWith(changes);
  if (address === (location.hash || "#")) return;
  if (replaces) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  window.dispatchEvent(new PopStateEvent("popstate"));
}
