// Chooses the repeat to show: the one that explains why its example is listed.
import { isInRange, kindAndScore } from "./address.js";
import { isOverruled, tone, verdictOf } from "./scores.js";
import { repeatText, wordsOf } from "./search.js";

// The URL's parameter for the repeat that the reader chose on each side.
export const REPEAT_PARAMETERS = ["repeat", "repeat_b"];
export const NO_REPEAT = { repeat: null, repeat_b: null };

const valueIn = (repeat, score) => verdictOf(repeat, score.name)?.value ?? null;

// Ranks the repeats by a value: highest first for a `sign` of 1, and those without one last.
const byValue = (score, sign) => (repeat) =>
  valueIn(repeat, score) === null ? -Infinity : sign * valueIn(repeat, score);

const isLabelled = (repeat) => Boolean(repeat.verdicts?.some((one) => one.is_label));

const statusOf = ({ status }) => (status === "gave up" ? "failed" : status);

function filterRank(report, side, state) {
  const [kind, score] = kindAndScore(report, side, state.show);
  if (state.show === "labelled") return isLabelled;
  if (state.show === "overruled") return (one) => Boolean(one.verdicts?.some(isOverruled));
  if (state.show === "in-progress") return (one) => one.status === "pending" && Boolean(one.steps);
  if (!score) return (one) => [statusOf(one), ...(one.selections ?? [])].includes(state.show);
  const best = score.is_lower_better ? -1 : 1;
  const ranks = new Map([
    ["no", byValue(score, -1)],
    ["yes", byValue(score, 1)],
    ["none", (one) => valueIn(one, score) === null],
    ["range", (one) => isInRange(valueIn(one, score), state)],
    ["worse", byValue(score, side ? -best : best)],
    ["better", byValue(score, side ? best : -best)],
    ["disagree", byValue(score, -best)],
  ]);
  return ranks.get(kind);
}

function orderRank(report, side, state) {
  const [kind, score, name] = kindAndScore(report, side, state.sort);
  const sign = kind === "up" ? -1 : 1;
  if (score) return byValue(score, sign);
  return ["seconds", "cost"].includes(name) && ((one) => sign * (one.amounts?.[name] ?? 0));
}

// The filter decides first, then the search and the order. After them a reader most likely wants a
// labelled repeat, or one that went wrong. A review takes the first that has an output.
export function repeatToShow(report, repeats, side, state) {
  if (repeats.length < 2) return repeats[0];
  if (state.review) return repeats.find((one) => one.status === "done") ?? repeats[0];
  const words = wordsOf(state.q);
  const isBad = ({ name, value, error }) => error || tone(report, name, value) === "bad";
  const ranks = [
    filterRank(report, side, state),
    (one) => words.filter((word) => word.test(repeatText(one))).length,
    orderRank(report, side, state),
    isLabelled,
    (one) => Boolean(one.error || one.verdicts?.some(isBad)),
    (one) => one.status !== "pending",
    (one) => Boolean(one.steps),
  ];
  let best = repeats;
  for (const rank of ranks.filter(Boolean)) {
    const values = best.map((one) => Number(rank(one)));
    const highest = Math.max(...values);
    best = best.filter((_, n) => values[n] === highest);
  }
  return best[0];
}
