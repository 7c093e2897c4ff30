// Decides which values a score can be labelled with, and reads typed numbers.
import { scoreNamed, verdictOf } from "./scores.js";

export const YES_OR_NO = { y: true, n: false };
export const WIN_OR_LOSS = { w: 1, "=": 0.5, l: 0 };
export const DIGITS = Object.fromEntries(Array.from({ length: 10 }, (_, digit) => [digit, digit]));

const MOST_BUTTONS = 11;

const reachingTen = new Set(); // each run and score that has had a value of 10 or more on a page

export const scoreToLabel = ({ report, state }) =>
  state.review ?? state.score ?? report.scores[0]?.name ?? "correct";

function wholeNumbers([lowest, highest]) {
  const [first, last] = [Math.ceil(lowest), Math.floor(highest)];
  const length = last - first < MOST_BUTTONS ? last - first + 1 : 0;
  return Object.fromEntries(Array.from({ length }, (_, n) => [first + n, first + n]));
}

// The ways to label the chosen score:
//   buttons     the value of each button, by the text that gives it
//   range       the lowest and the highest number that may be typed, or null if none may be
//   needsEnter  whether a digit only starts a number, since a second digit may follow
export function choicesFor(shown) {
  const name = scoreToLabel(shown);
  const { is_share = true, scale, baseline } = scoreNamed(shown.report, name) ?? {};
  if (baseline) return { buttons: WIN_OR_LOSS, range: null };
  if (scale) {
    const needsEnter = scale[0] < 0 || scale[1] >= 10;
    return { buttons: wholeNumbers(scale), range: scale, needsEnter };
  }
  const values = shown.page.rows
    .flatMap(({ example }) => example.sides[0].filter((one) => one.status === "done"))
    .map((one) => (verdictOf(one, name) ?? one.hidden)?.value);
  if (is_share && values.some((value) => typeof value === "boolean")) {
    return { buttons: YES_OR_NO, range: null };
  }
  const id = JSON.stringify([shown.state.run, name]);
  if (values.some((value) => value >= 10)) reachingTen.add(id);
  // A score that is new, or has only been 0 or 1 so far, may turn out to be yes/no or a mark.
  const buttons = { ...(is_share && YES_OR_NO), ...DIGITS };
  return { buttons, range: [-Infinity, Infinity], needsEnter: reachingTen.has(id) };
}

// Reads a decimal point or a decimal comma. "1,000" could mean 1 or 1000, so it is not a number.
function typedNumber(text) {
  const isNumber = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i.test(text);
  const isAmbiguous = /^[+-]?[1-9]\d{0,2},\d{3}$/.test(text);
  return isNumber && !isAmbiguous ? Number(text.replace(",", ".")) : Number.NaN;
}

// Gives the `value` of a key or a typed number, or else the `problem` with it.
export function readChoice(shown, text) {
  const { buttons, range } = choicesFor(shown);
  const value = typedNumber(text);
  if (Object.hasOwn(buttons, text)) return { value: buttons[text] };
  if (range && Number.isFinite(value) && value >= range[0] && value <= range[1]) return { value };
  let advice = `Press ${Object.keys(buttons).join(" or ")}.`;
  if (range) advice = "Give a number such as 3.5, with no separator of thousands.";
  if (Number.isFinite(range?.[0])) advice = `Give a number from ${range[0]} to ${range[1]}.`;
  return { problem: `"${text}" is not a value of ${scoreToLabel(shown)}. ${advice}` };
}
