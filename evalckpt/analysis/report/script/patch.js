// Updates the page in place. A node that stays keeps its focus, selection, scroll position and,
// for <details>, whether it is open. Nodes with different `data-key`s never become each other.

function identityOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  if (node.dataset.key !== undefined) return `key ${node.dataset.key}`;
  const title = node.matches("details, figure") ? node.firstElementChild?.textContent : "";
  return `${node.nodeName} ${node.id} ${node.classList[0]} ${title}`;
}

// For each new node, the old node that it updates, if any. Equal nodes are paired first.
function counterparts(olds, news) {
  const unpaired = new Map();
  for (const old of olds) {
    const identity = identityOf(old);
    if (!unpaired.has(identity)) unpaired.set(identity, []);
    unpaired.get(identity).push(old);
  }
  const candidates = news.map((node) => unpaired.get(identityOf(node)) ?? []);
  const equal = news.map((node, n) => {
    const place = candidates[n].findIndex((old) => old.isEqualNode(node));
    return place < 0 ? null : candidates[n].splice(place, 1)[0];
  });
  return equal.map((old, n) => old ?? candidates[n].shift());
}

// Replaces only the characters that differ, so that a selection of the others stays.
function patchText(old, text) {
  const shortest = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < shortest && old.data[head] === text[head]) head++;
  while (head + tail < shortest && old.data.at(-1 - tail) === text.at(-1 - tail)) tail++;
  old.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

function patchNode(old, node) {
  if (old.isEqualNode(node)) return;
  if (!(old instanceof Element)) return patchText(old, node.data);
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patch(old, [...node.childNodes]);
}

export const nodesInUse = () => [getSelection().anchorNode, document.activeElement].filter(Boolean);

// Gives `parent` the children `wanted`, reusing those that it has.
export function patch(parent, wanted) {
  const news = wanted.filter(Boolean).map((one) => (one instanceof Node ? one : new Text(one)));
  const olds = counterparts(parent.childNodes, news);
  const kept = new Set(olds);
  for (const old of [...parent.childNodes]) if (!kept.has(old)) old.remove();
  let cursor = parent.firstChild;
  news.forEach((node, n) => {
    const old = olds[n];
    if (old) patchNode(old, node);
    // A node that is moved loses the focus and the selection, so the others move around it.
    const stays = old && (old === cursor || nodesInUse().some((used) => old.contains(used)));
    while (stays && cursor !== old) {
      const passed = cursor;
      cursor = cursor.nextSibling;
      parent.append(passed);
    }
    if (stays) cursor = old.nextSibling;
    else parent.insertBefore(old ?? node, cursor);
  });
}
