// What a review asks of the source, and what it hides until a label is given.
import { byId } from "./dom.js";
import { patch } from "./patch.js";
import { hasLabel, scoreNamed, verdictOf } from "./scores.js";

// A filter, a search or an order could give the verdict away, so a review has none.
export function reviewState({ run, review, key, page, repeat, exact }) {
  const state = { run, review, key, page, repeat, exact, sort: "sample" };
  return Object.fromEntries(Object.entries(state).filter(([, value]) => value !== undefined));
}

// A review shows each example's first output, and the corrected estimate needs that one's label.
export function needsLabel({ example }, score) {
  const first = example.sides[0].find((one) => one.status === "done");
  return Boolean(first?.output_hash) && !hasLabel(first, score);
}

// A pairwise judge's first prompt has both outputs, and no verdict. A run has the baseline's output
// nowhere else.
function comparisonIn(judging, { name, baseline }) {
  const turns = judging?.items.find((one) => one.box === name)?.of.items;
  const prompt = turns?.find((one) => one.box === "user")?.of;
  return prompt ?? `This run has no such prompt. Read this example in ${baseline}.`;
}

// The other scores go too, since they often agree with the one under review.
function withoutVerdicts(row, score) {
  if (!row?.example) return row;
  const hide = (one) => {
    if (hasLabel(one, score.name)) return one;
    const { verdicts, judging, outage, selections, ...rest } = one;
    if (score.baseline && one.output_hash) rest.comparison = comparisonIn(judging, score);
    return { ...rest, hidden: verdictOf(one, score.name) ?? {} };
  };
  return {
    ...row,
    example: { ...row.example, sides: row.example.sides.map((all) => all.map(hide)) },
  };
}

// The page without the scores of unlabelled repeats. The score under review is kept in `hidden`,
// which is never drawn.
export function blinded(page, report, name) {
  const score = scoreNamed(report, name) ?? { name };
  return {
    ...page,
    rows: page.rows.map((row) => withoutVerdicts(row, score)),
    opened: withoutVerdicts(page.opened, score),
  };
}

export function showReviewBar({ state, page }) {
  const end = page.opened || page.progress ? "" : " No finished example is left to label.";
  const words = `Review of ${state.review}, in random order. Scores are hidden until you give a label.`;
  byId("reviewing").hidden = !state.review;
  patch(byId("reviewing"), [state.review && words + end]);
  byId("previous").hidden = byId("next").hidden = Boolean(state.review);
  if (state.review) byId("more").hidden = true;
  byId("review").textContent = state.review ? "End the review" : "Review";
}
