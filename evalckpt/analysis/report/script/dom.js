// Creates elements. Strings become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children) if (child || child === 0) node.append(child);
  return node;
}

export const withProperties = (node, properties) => Object.assign(node, properties);

// `patch` tells nodes apart by their keys.
export function withKey(node, key) {
  node.dataset.key = key;
  return node;
}
