// The chart, the table and the chosen layer. Names come from models: they are only ever set as text.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const EXACT_DB = 150;
const POOR_DB = 20;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(byId("chart").namespaceURI, tag), attributes, children);

const optional = (format) => (value) => (value == null ? "" : format(value));
const db = optional((v) => (v >= EXACT_DB ? "exact" : v <= -EXACT_DB ? "lost" : v.toFixed(1)));
const inDb = optional((v) => db(v) + (Math.abs(v) < EXACT_DB ? " dB" : ""));
const fixed = (digits) => optional((v) => v.toFixed(digits));
const percent = optional((v) => (v === 0 ? "" : v < 0.001 ? "<0.1%" : `${(100 * v).toFixed(1)}%`));
const plain = optional(String);
const number = optional((v) => {
  const extreme = v !== 0 && (Math.abs(v) < 1e-3 || Math.abs(v) >= 1e5);
  return extreme ? Number(v.toPrecision(3)).toExponential() : String(Number(v.toPrecision(4)));
});
const span = optional(([low, high]) => `${number(low)} to ${number(high)}`);
const effect = optional(
  (e) => `${e.estimated ? "an estimated " : ""}${percent(e.share) || "0%"} of the noise; exact, ${e.measured ? "" : "about "}${e.gain_db.toFixed(1)} dB more`,
);
const noiseShare = (t) => (t.sensitivity?.share ?? 0) + (t.weights_sensitivity?.share ?? 0);
const isPoor = (v) => v != null && v < POOR_DB;

// A column is [title, explanation, value, format, the direction that puts the worst first, is bad].
const KINDS = {
  analyze: () => ({
    rows: report.tensors,
    limit: POOR_DB,
    series: [
      { title: "Added by the layer itself", colour: "orange", value: (t) => t.local_sqnr_db, dots: true },
      { title: "Accumulated", colour: "blue", value: (t) => t.sqnr_db },
      { title: "Accumulated at 16 bits", colour: "green", value: (t) => t.wide_sqnr_db },
    ],
    bars: report.sensitivity_inputs ? { title: "Share of the outputs' noise", value: noiseShare } : null,
    columns: [
      ["Layer", "Its operators", (t) => t.ops.join("+"), plain, 1],
      ["SQNR", "Accumulated so far, in dB", (t) => t.sqnr_db, db, 1, (v) => v < POOR_DB / 2],
      ["16\u2011bit SQNR", "Accumulated SQNR of the 16-bit model", (t) => t.wide_sqnr_db, db, 1, isPoor],
      ["Own SQNR", "Of this layer alone, on exact inputs", (t) => t.local_sqnr_db, db, 1, isPoor],
      ["Clipped", "Share of the exact values outside the range", (t) => t.clipped, percent, -1, (v) => v > 0.01],
      ["Levels", "Integer levels that were really used", (t) => t.levels, plain, 1, (v) => v != null && v < 16],
      ["Channel spread", "The largest channel over the median one", (t) => t.channel_spread, (v) => (v >= 100 ? number(Math.round(v)) : fixed(1)(v)), -1],
      ["Noise share", "Of the outputs' noise, with its weights; the smaller shares are estimated", (t) => noiseShare(t) || null, percent, -1, (v) => v >= 0.25],
      ["Gain", "dB that the outputs gain if this tensor is exact; mostly estimated", (t) => t.sensitivity?.gain_db, fixed(1), -1],
      ["Weights gain", "dB that the outputs gain if these weights are exact; mostly estimated", (t) => t.weights_sensitivity?.gain_db, fixed(1), -1],
    ],
    facts: (t) => [
      ["Layer", `${t.ops.join(" + ")}, ${t.dtype}[${t.shape.join(", ")}]`],
      ["Values", span(t.seen)],
      ["Range", t.range && `${span(t.range)}, step ${number(t.scale)}`],
      ["Accumulated", `${inDb(t.sqnr_db)}, cosine ${t.cosine.toFixed(4)}`],
      ["Own", `${inDb(t.local_sqnr_db)}, cosine ${t.local_cosine.toFixed(4)}`],
      ["Rounding", effect(t.sensitivity)],
      ["Weights", effect(t.weights_sensitivity) || inDb(t.weights_sqnr_db)],
      ["Notes", [...t.notes, ...(t.matched ? [] : ["the float model has no such tensor"])].join("; ")],
    ],
    titles: ["Float values, and the quantized range", "Integer against float", "float", "integer"],
    worst: noiseShare,
  }),
  traces: () => ({
    rows: report.layers,
    limit: report.min_sqnr,
    series: [{ title: "B against A", colour: "blue", value: (t) => t.sqnr_db }],
    bars: report.min_sqnr == null ? { title: "Share of the values that differ", value: (t) => t.differing ?? 0 } : null,
    columns: [
      ["Id in A", "Its data id", (t) => t.id_a, plain, 1],
      ["Id in B", "Its data id", (t) => t.id_b, plain, 1],
      ["Status", "", (t) => t.status, plain, 1, (v) => v !== "identical" && v !== "close"],
      ["SQNR", "Of B against A, in dB", (t) => t.sqnr_db, db, 1],
      ["Cosine", "", (t) => t.cosine, fixed(4), 1],
      ["Largest gap", "", (t) => t.max_abs, number, -1],
      ["Differing", "Share of the values that are not equal", (t) => t.differing, percent, -1],
    ],
    facts: (t) => [
      ["Shape", `[${t.shape.join(", ")}]`],
      ["Status", t.status],
      ["Compared as", t.compared],
      ["SQNR", inDb(t.sqnr_db)],
    ],
    titles: ["Values in A", "B against A", "A", "B"],
    worst: (t) => -(t.sqnr_db ?? EXACT_DB),
  }),
};

const kind = KINDS[byId("report").dataset.kind]();
const rows = kind.rows;
const isUsed = (value) => rows.some((row) => value(row) != null);
const series = kind.series.filter((entry) => isUsed(entry.value));
const indexOf = new Map(rows.map((row, index) => [row.name, index]));
const flagged = new Map();
report.findings.forEach((finding, at) => {
  const index = indexOf.get(finding.layer);
  if (index !== undefined && !flagged.has(index)) flagged.set(index, [at + 1, finding.severity]);
});
const state = { chosen: 0, from: 0, to: rows.length - 1 };

function scale(from, to, start, end) {
  return (value) => start + ((value - from) / (to - from || 1)) * (end - start);
}

function ticks(low, high, count) {
  const rough = (high - low) / count || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.max(Math.floor(high / step) - first + 1, 0) }, (_, i) => (first + i) * step);
}

const label = (x, y, text, anchor = "middle", more = {}) =>
  svg("text", { x, y, "text-anchor": anchor, ...more }, text);
const rule = (x1, y1, x2, y2, style = "grid") => svg("line", { x1, y1, x2, y2, class: style });
const box = (x, y, width, height, style) => svg("rect", { x, y, width, height, class: style });

// The chart

const LEFT = 58, TOP = 28, BOTTOM = 238, BARS_TOP = 268, BARS_BOTTOM = 328;
const chart = { x: null, at: null, cursor: null, band: null, height: 0 };

function drawChart() {
  const node = byId("chart"), right = node.clientWidth - 20;
  const shown = Array.from({ length: state.to - state.from + 1 }, (_, i) => state.from + i);
  const values = series.flatMap((s) => shown.map((i) => s.value(rows[i]))).filter((v) => v != null);
  const inexact = values.filter((v) => Math.abs(v) < EXACT_DB).sort((a, b) => a - b);
  // A few nearly exact tensors would squeeze all the others.
  const usual = inexact[Math.floor(0.97 * (inexact.length - 1))] ?? 0;
  const low = Math.max(Math.floor(Math.min(10, ...values) / 10) * 10, -40);
  const high = Math.min(Math.ceil(Math.max(30, usual) / 10) * 10, 110);
  // What is exact has no place on the scale, and gets a line of its own.
  const hasExact = values.some((v) => v >= EXACT_DB);
  const onScale = scale(low, high, BOTTOM, TOP + (hasExact ? 22 : 0));
  const y = (v) => (v >= EXACT_DB ? TOP + 4 : onScale(Math.min(Math.max(v, low), high)));
  const x = (chart.x = scale(state.from - 0.5, state.to + 0.5, LEFT, right));
  chart.at = scale(LEFT, right, state.from - 0.5, state.to + 0.5);
  const pitch = x(1) - x(0), foot = kind.bars ? BARS_BOTTOM : BOTTOM, parts = [];

  for (const v of [...new Set([...ticks(low, high, 6), high]), ...(hasExact ? [EXACT_DB] : [])]) {
    const text = v >= EXACT_DB ? "exact" : `${v}${v === high && inexact.at(-1) > high ? "+" : ""} dB`;
    parts.push(rule(LEFT, y(v), right, y(v)), label(LEFT - 6, y(v) + 4, text, "end"));
  }
  if (kind.limit != null) parts.push(rule(LEFT, y(kind.limit), right, y(kind.limit), "dashed faint"));
  for (const v of ticks(state.from + 1, state.to + 1, right / 110).filter(Number.isInteger)) {
    parts.push(label(x(v - 1), foot + 16, String(v)));
  }
  for (const { colour, value, dots } of series) {
    const points = shown.filter((i) => value(rows[i]) != null).map((i) => [x(i), y(value(rows[i]))]);
    if (!dots) parts.push(svg("polyline", { points: points.join(" "), class: `line ${colour}`, "stroke-width": pitch < 3 ? 1 : 1.6 }));
    const r = dots ? Math.min(Math.max(pitch / 3, 1.3), 3.2) : 2;
    if (dots || pitch > 8) parts.push(...points.map(([cx, cy]) => svg("circle", { cx, cy, r, class: `mark ${colour}` })));
  }
  if (kind.bars) {
    const most = Math.max(...shown.map((i) => kind.bars.value(rows[i]))) || 1;
    const top = scale(0, most, BARS_BOTTOM, BARS_TOP), width = Math.min(Math.max(pitch - 1, 1.5), 18);
    parts.push(rule(LEFT, BARS_BOTTOM, right, BARS_BOTTOM), rule(LEFT, BARS_TOP, right, BARS_TOP));
    parts.push(label(LEFT - 6, BARS_TOP + 4, percent(most), "end"), label(LEFT - 6, BARS_BOTTOM + 4, "0", "end"));
    parts.push(label(LEFT, BARS_TOP - 6, kind.bars.title, "start"));
    for (const i of shown) {
      const from = top(kind.bars.value(rows[i]));
      parts.push(box(x(i) - width / 2, from, width, BARS_BOTTOM - from, "mark purple"));
    }
  }
  // Where badges would overlap, the worse finding gets one.
  const taken = [];
  for (const [i, [rank, severity]] of flagged) {
    if (i < state.from || i > state.to || taken.some((other) => Math.abs(other - x(i)) < 19)) continue;
    taken.push(x(i));
    parts.push(rule(x(i), 19, x(i), BOTTOM, `dashed toned ${severity}`));
    parts.push(svg("circle", { cx: x(i), cy: 10, r: 9, class: `mark toned ${severity}` }));
    parts.push(label(x(i), 14, String(rank), "middle", { class: "badge" }));
  }
  chart.cursor = box(0, TOP - 4, Math.max(Math.min(pitch, 24), 5), foot - TOP + 4, "band blue");
  chart.band = box(0, TOP - 4, 0, foot - TOP + 4, "band faint");
  node.setAttribute("height", foot + 22);
  node.replaceChildren(chart.cursor, chart.band, ...parts);
  byId("unzoom").hidden = shown.length === rows.length;
  moveCursor();
}

function moveCursor() {
  const inside = state.chosen >= state.from && state.chosen <= state.to;
  chart.cursor.setAttribute("x", chart.x(state.chosen) - chart.cursor.getAttribute("width") / 2);
  chart.cursor.setAttribute("visibility", inside ? "visible" : "hidden");
}

function zoom(from, to) {
  Object.assign(state, { from, to });
  drawChart();
}

function listenToChart() {
  const node = byId("chart");
  const offset = (event) => event.clientX - node.getBoundingClientRect().left;
  const layerAt = (x) => Math.min(Math.max(Math.round(chart.at(x)), state.from), state.to);
  let pressed = null;
  node.addEventListener("pointerdown", (event) => {
    pressed = offset(event);
    node.setPointerCapture(event.pointerId);
  });
  node.addEventListener("pointermove", (event) => {
    const x = offset(event), row = rows[layerAt(x)];
    const figures = series.map((s) => `${s.title.toLowerCase()}: ${inDb(s.value(row)) || "none"}`);
    byId("pointed").textContent = `${layerAt(x) + 1}. ${row.name} \u2014 ${figures.join(", ")}`;
    if (pressed !== null) fill(chart.band, { x: Math.min(x, pressed), width: Math.abs(x - pressed) }, []);
  });
  node.addEventListener("pointerup", (event) => {
    if (pressed === null) return;
    const x = offset(event), [from, to] = [layerAt(Math.min(x, pressed)), layerAt(Math.max(x, pressed))];
    if (Math.abs(x - pressed) > 6 && to > from) zoom(from, to);
    else choose(layerAt(x));
    release();
  });
  const release = () => {
    pressed = null;
    chart.band.setAttribute("width", 0);
  };
  node.addEventListener("pointercancel", release);
  byId("unzoom").addEventListener("click", () => zoom(0, rows.length - 1));
  window.addEventListener("resize", drawChart);
}

// The table

const columns = [
  ["#", "The order in which the layers run", (_, index) => index + 1, plain, 1],
  ["Tensor", "", (row) => row.name, plain, 1],
  ...kind.columns.filter(([, , value]) => isUsed(value)),
];
const isText = ([, , value]) => typeof value(rows[0], 0) === "string";
const body = html("tbody");
const lines = rows.map((row, index) => {
  const cells = columns.map((column) => {
    const [, , value, format, , isBad] = column, found = value(row, index);
    return html("td", { class: `${isText(column) ? "ops" : "n"} ${isBad?.(found) ? "bad" : ""}` }, format(found));
  });
  cells[1].className = "name";
  cells[1].replaceChildren(...row.name.split(/(?=\/)/).flatMap((piece) => [piece, html("wbr")]));
  if (flagged.has(index)) {
    const [rank, severity] = flagged.get(index);
    cells[1].prepend(html("span", { class: `number ${severity}` }, String(rank)));
  }
  return html("tr", { "data-index": index }, ...cells);
});

function sortBy(column, header) {
  const [, , value, , worstFirst] = column, before = header.getAttribute("aria-sort");
  const direction = before ? (before === "ascending" ? -1 : 1) : worstFirst;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const keys = rows.map(value);
  const order = (a, b) => (keys[a] == null) - (keys[b] == null) || direction * ((keys[a] > keys[b]) - (keys[a] < keys[b]));
  body.replaceChildren(...[...keys.keys()].sort(order).map((index) => lines[index]));
  byId("scroller").scrollTop = 0;
}

function drawTable() {
  const headers = columns.map((column) => {
    const header = html("th", { class: isText(column) ? "" : "n", title: column[1] }, html("button", {}, column[0]));
    header.addEventListener("click", () => sortBy(column, header));
    return header;
  });
  byId("table").append(html("thead", {}, html("tr", {}, ...headers)), body);
  sortBy(columns[0], headers[0]);
  body.addEventListener("click", (event) => choose(Number(event.target.closest("tr").dataset.index)));
  byId("filter").addEventListener("input", (event) => {
    const wanted = event.target.value.trim().toLowerCase();
    rows.forEach((row, index) => {
      lines[index].hidden = ![row.name, ...(row.ops ?? [])].some((text) => text.toLowerCase().includes(wanted));
    });
  });
  byId("scroller").addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const visible = [...body.children].filter((line) => !line.hidden);
    const next = visible[visible.indexOf(lines[state.chosen]) + step];
    if (next) choose(Number(next.dataset.index));
  });
}

function reveal(line) {
  const scroller = byId("scroller"), head = byId("table").tHead.offsetHeight;
  const above = line.offsetTop - head < scroller.scrollTop;
  const below = line.offsetTop + line.offsetHeight > scroller.scrollTop + scroller.clientHeight;
  if (!line.hidden && (above || below)) scroller.scrollTop = line.offsetTop - scroller.clientHeight / 2;
}

// The chosen layer

const PLOT = { width: 380, left: 52, right: 366, top: 8 };

function padded(values) {
  const low = Math.min(...values), high = Math.max(...values);
  const margin = (high - low) * 0.04 || Math.abs(low) * 0.1 || 1;
  return [low - margin, high + margin];
}

function plot(name, bottom, [low, high], title) {
  const x = scale(low, high, PLOT.left, PLOT.right);
  const node = svg("svg", { viewBox: `0 0 ${PLOT.width} ${bottom + 34}`, class: name, role: "img" });
  for (const v of ticks(low, high, 5)) {
    node.append(rule(x(v), PLOT.top, x(v), bottom), label(x(v), bottom + 14, number(v)));
  }
  node.append(label(PLOT.right, bottom + 29, title, "end"));
  return [node, x];
}

function histogram({ histogram: { low, high, counts }, range }) {
  const bottom = 128, [node, x] = plot("histogram", bottom, padded([low, high, ...(range ?? [])]), kind.titles[2]);
  const total = counts.reduce((a, b) => a + b), most = Math.max(...counts);
  const y = scale(Math.log10(0.5), Math.log10(most), bottom, PLOT.top + 4);
  for (let share = 1; share * total >= 1; share /= total > 30000 ? 100 : 10) {
    if (share * total > most) continue;
    const at = y(Math.log10(share * total));
    node.append(rule(PLOT.left, at, PLOT.right, at), label(PLOT.left - 5, at + 4, `${number(100 * share)}%`, "end"));
  }
  if (range) {
    node.append(box(x(range[0]), PLOT.top, x(range[1]) - x(range[0]), bottom - PLOT.top, "band green"));
  }
  const step = (high - low) / counts.length;
  counts.forEach((count, at) => {
    const from = low + at * step, top = y(Math.log10(count));
    const outside = range && (from > range[1] || from + step < range[0]);
    const width = Math.max(x(from + step) - x(from) - 0.4, 1);
    if (count) node.append(box(x(from), top, width, bottom - top, outside ? "mark toned error" : "mark blue"));
  });
  node.append(...(range ?? []).map((end) => rule(x(end), PLOT.top, x(end), bottom, "dashed green")));
  return node;
}

function scatter({ points }) {
  const bottom = 218, [low, high] = padded(points.flat());
  const [node, x] = plot("scatter", bottom, [low, high], kind.titles[2]), y = scale(low, high, bottom, PLOT.top);
  for (const v of ticks(low, high, 5)) {
    node.append(rule(PLOT.left, y(v), PLOT.right, y(v)), label(PLOT.left - 5, y(v) + 4, number(v), "end"));
  }
  node.append(rule(x(low), y(low), x(high), y(high), "dashed faint"));
  node.append(label(PLOT.left + 4, PLOT.top + 10, kind.titles[3], "start"));
  node.append(...points.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 2.4, class: "cloud blue" })));
  return node;
}

function choose(index) {
  lines[state.chosen].classList.remove("chosen");
  state.chosen = index;
  lines[index].classList.add("chosen");
  reveal(lines[index]);
  moveCursor();
  const row = rows[index], facts = kind.facts(row).filter(([, text]) => text);
  byId("detail").replaceChildren(
    html("h3", { class: "name" }, row.name),
    html("dl", {}, ...facts.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)])),
    ...(row.histogram ? [html("h4", {}, kind.titles[0]), histogram(row)] : []),
    ...(row.points.length ? [html("h4", {}, kind.titles[1]), scatter(row)] : []),
  );
}

if (rows.length) {
  byId("legend").append(
    ...series.map((s) => html("span", {}, html("i", { class: `${s.colour} ${s.dots ? "dots" : ""}` }), s.title)),
  );
  drawChart();
  listenToChart();
  drawTable();
  for (const button of document.querySelectorAll("button[data-tensor]")) {
    button.hidden = !indexOf.has(button.dataset.tensor);
    button.addEventListener("click", () => {
      choose(indexOf.get(button.dataset.tensor));
      byId("detail").scrollIntoView({ block: "nearest" });
    });
  }
  const scores = rows.map(kind.worst);
  choose(flagged.keys().next().value ?? scores.indexOf(Math.max(...scores)));
}
