// Reads and draws the scores and the status of an example's repeats.
import { element } from "./dom.js";
import { formatValue } from "./formats.js";

export const scoreNamed = (report, name) => report.scores.find((one) => one.name === name);

export const verdictOf = (repeat, name) =>
  repeat?.verdicts?.find((one) => one.name === name && !one.error);

export const hasLabel = (repeat, score) => Boolean(verdictOf(repeat, score)?.is_label);

// The CSS class for a yes/no score's value: "good" or "bad". Other scores have none.
export function tone(report, name, value) {
  const score = scoreNamed(report, name);
  if (!score?.is_share || (value ?? null) === null) return "";
  return Boolean(value) === score.is_lower_better ? "bad" : "good";
}

const OUTCOMES = { 1: "win", 0.5: "tie", 0: "loss" };

export function scoreText(report, name, value) {
  const outcome = scoreNamed(report, name)?.baseline && OUTCOMES[value];
  return outcome || formatValue(tone(report, name, value) ? Boolean(value) : value);
}

// Whether a label differs from a value that the scorer gave.
export const isOverruled = ({ is_label, value, raw }) =>
  Boolean(is_label) && (raw ?? null) !== null && Number(raw) !== Number(value);

// The words and the CSS class for a repeat that has no output.
export function statusMark({ status }) {
  return {
    failed: ["⚠ failed", "failed"],
    "gave up": ["⊘ gave up", "gave-up"],
    damaged: ["damaged", "bad"],
    pending: ["pending", ""],
  }[status];
}

function scoreChip(report, { name, is_share }, repeats) {
  const verdicts = repeats.map((one) => verdictOf(one, name));
  const given = verdicts.filter((verdict) => (verdict?.value ?? null) !== null);
  if (!given.length) return null;
  const sum = given.reduce((total, { value }) => total + value, 0);
  const isSplit = is_share && sum > 0 && sum < given.length;
  const mean = is_share ? `${sum} of ${given.length}` : formatValue(sum / given.length);
  const words = given.length > 1 ? mean : scoreText(report, name, sum);
  const labelled = given.some(isOverruled) ? "label, differs" : "label";
  return element(
    "span",
    `chip ${isSplit ? "" : tone(report, name, sum)}`,
    `${name} ${words}${given.some((one) => one.is_label) ? ` (${labelled})` : ""}`,
  );
}

// The problems and the scores of all the repeats, as the list shows them.
export function chips(report, repeats) {
  const problems = repeats.flatMap((one) => [
    statusMark(one),
    one.is_cut_off && ["cut off", "bad"],
    one.outage && ["outage", "bad"],
    ...(one.verdicts ?? []).map(({ name, error }) => error && [`⚠ ${name} failed`, "failed"]),
  ]);
  return [
    ...[...new Map(problems.filter(Boolean))].map(([words, kind]) =>
      element("span", `chip ${kind}`, words),
    ),
    ...report.scores.map((score) => scoreChip(report, score, repeats)),
  ];
}
