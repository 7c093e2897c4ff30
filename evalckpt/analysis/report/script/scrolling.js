// Keeps what the reader looks at in its place on the screen while the page is redrawn.
import { nodesInUse } from "./patch.js";

const LANDMARKS = "h1, h3, p, pre, tr, figure, summary, .text, #controls";

// Notes where the visible content of a scrolled element is. The result scrolls it back to there.
export function rememberPosition(scroller, content) {
  if (!scroller.scrollTop) return () => {};
  const top = (node) => node.getBoundingClientRect().top;
  const edge = Math.max(0, top(scroller));
  const isVisible = (node) => {
    const box = node.getBoundingClientRect();
    return box.height > 0 && box.bottom > edge && box.top < edge + scroller.clientHeight;
  };
  const visible = content.flatMap((one) => [...one.querySelectorAll(LANDMARKS)]).filter(isVisible);
  const isInUse = (node) =>
    node.matches("[aria-current], :hover") || nodesInUse().some((used) => node.contains(used));
  const places = [...visible.filter(isInUse), ...visible].map((node) => [node, top(node)]);
  return () => {
    const [node, before] = places.find(([one]) => one.getClientRects().length) ?? [];
    if (node && Math.abs(top(node) - before) >= 1) scroller.scrollTop += top(node) - before;
  };
}
