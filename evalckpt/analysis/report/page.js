"use strict";
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const { sides, changes, rows } = JSON.parse(byId("data").textContent);
const sideNumbers = [...Array(sides).keys()];
const named = (name, side) => (sides > 1 ? `${name} (${"ab"[side]})` : name);

// Strings become text nodes, never markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function spelled(value) {
  if (value === null || value === undefined) return "";
  if (typeof value === "boolean") return value ? "yes" : "no";
  const isLong = typeof value === "number" && !Number.isInteger(value);
  return String(isLong ? Number(value.toPrecision(4)) : value);
}

const isImage = (text) => /^data:image\/png;base64,[\w+/=]+$/.test(text);
const tone = (value) => (value === true ? "good" : value === false || value === "failed" ? "bad" : "");
const scoreOf = (side, name) => side?.scores.find(([other]) => other === name)?.[1];

function preview(row, parts) {
  const texts = parts.map(([, text]) => (isImage(text) ? "(image)" : text.slice(0, 300)));
  return texts.filter((text) => parts.length === 1 || text !== row.key).join(" · ");
}

// Whether each score holds only yes and no.
const scores = new Map();
for (const [name, value] of rows.flatMap((row) => row.sides.flatMap((side) => side?.scores ?? []))) {
  scores.set(name, (scores.get(name) ?? true) && typeof value !== "number");
}

const forEachSide = (title, read, kind) =>
  sideNumbers.map((n) => ({ title: named(title, n), value: (row) => read(row.sides[n], row), kind }));
const columns = [
  { title: "key", value: (row) => row.key },
  ...(rows.some((row) => row.repeat) ? [{ title: "repeat", value: (row) => row.repeat }] : []),
  ...forEachSide("status", (side) => side?.status ?? "absent"),
  ...[...scores.keys()].flatMap((name) => forEachSide(name, (side) => scoreOf(side, name))),
  { title: "input", value: (row) => preview(row, row.input), kind: "text" },
  ...forEachSide("output", (side) => side && (side.error || preview({}, side.output)), "text"),
  ...(sides > 1 ? [] : forEachSide("seconds", (side) => side.seconds)),
];

function inRange(value) {
  const [least, most] = [byId("least").valueAsNumber, byId("most").valueAsNumber];
  return value !== undefined && value !== null && !(value < least) && !(value > most);
}

const filters = changes.map((label, n) => ({ label, test: (row) => row.changes.includes(n) }));
for (const [name, isYesNo] of scores) {
  for (const n of sideNumbers) {
    const add = (words, test, isRange) =>
      filters.push({
        label: `${named(name, n)}: ${words}`,
        test: (row) => test(scoreOf(row.sides[n], name)),
        isRange,
      });
    if (isYesNo) for (const wanted of [true, false]) add(spelled(wanted), (v) => v === wanted);
    else add("in a range", inRange, true);
    add("no score", (value) => value === undefined || value === null);
  }
}

function searchable(row) {
  const parts = row.sides.flatMap((side) => (side ? [...side.output, ...side.details] : []));
  const texts = [...row.input, ...parts].map(([, text]) => text).filter((text) => !isImage(text));
  return (row.words ??= [row.key, ...texts].join("\n").toLowerCase());
}

let sorting = { column: null, direction: 1 };
let matches = rows;
let start = 0;

function sorted(list) {
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  const isBlank = (value) => value === undefined || value === null || value === "";
  const order = ([x], [y]) =>
    isBlank(x) || isBlank(y)
      ? isBlank(x) - isBlank(y)
      : sorting.direction * (typeof x === "string" ? compare(x, y) : x - y);
  return list.map((row) => [sorting.column.value(row), row]).sort(order).map(([, row]) => row);
}

function select() {
  const words = byId("search").value.trim().toLowerCase();
  const status = byId("status").value;
  const filter = filters[byId("score").selectedIndex - 1];
  byId("range").hidden = !filter?.isRange;
  matches = rows.filter(
    (row) =>
      (!status || row.sides.some((side) => side?.status === status)) &&
      (!filter || filter.test(row)) &&
      (!words || searchable(row).includes(words)),
  );
  if (sorting.column) matches = sorted(matches);
  show(0);
}

function tableRow(row) {
  const cells = columns.map(({ value, kind }) =>
    element("td", kind ?? tone(value(row)), element("div", "", spelled(value(row)))),
  );
  const line = element("tr", "", ...cells);
  line.tabIndex = 0;
  line.onclick = () => openExample(row);
  line.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // The same key press would close the dialog again.
    openExample(row);
  };
  return line;
}

function show(from) {
  start = from;
  const page = matches.slice(start, start + PAGE);
  document.querySelector("#examples tbody").replaceChildren(...page.map(tableRow));
  const [first, last, all] = [start + 1, start + page.length, matches.length].map((n) =>
    n.toLocaleString("en"),
  );
  byId("count").textContent = page.length ? `${first} to ${last} of ${all}` : "Nothing matches";
  byId("previous").disabled = start === 0;
  byId("next").disabled = start + PAGE >= matches.length;
}

function blocks(parts) {
  return parts.flatMap(([label, text]) => [
    element("h3", "", label),
    isImage(text)
      ? Object.assign(element("img"), { src: text, alt: label })
      : element("pre", "", text),
  ]);
}

function sidePanel(side, n) {
  const facts = [["status", side?.status ?? "absent"], ...(side?.scores ?? [])];
  if (typeof side?.seconds === "number") facts.push(["seconds", side.seconds]);
  const lines = facts.map(([name, value]) => element("div", tone(value), `${name}: ${spelled(value)}`));
  const parts = side ? [...side.output, ...side.details] : [];
  return element("div", "", element("h3", "", named("result", n)), ...lines, ...blocks(parts));
}

function openExample(row) {
  byId("opened").textContent = row.key + (row.repeat ? `, repeat ${row.repeat}` : "");
  byId("detail").replaceChildren(...blocks(row.input), element("div", "sides", ...row.sides.map(sidePanel)));
  document.querySelector("dialog").showModal();
}

for (const column of columns) {
  const heading = element("th", "", element("button", "", column.title));
  heading.onclick = () => {
    sorting = { column, direction: sorting.column === column ? -sorting.direction : 1 };
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sorting.direction > 0 ? "ascending" : "descending");
    select();
  };
  document.querySelector("#examples thead tr").append(heading);
}
for (const { label } of filters) byId("score").append(element("option", "", label));
byId("controls").oninput = select;
byId("previous").onclick = () => show(start - PAGE);
byId("next").onclick = () => show(start + PAGE);
byId("close").onclick = () => document.querySelector("dialog").close();
select();
