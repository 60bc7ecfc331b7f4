"use strict";
// The data reaches the page only through `append` or an attribute, so it is never read as HTML.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const STATUSES = ["built", "cached", "stored", "dropped", "failed"];
const numbers = new Intl.NumberFormat("en-US");
const count = (number) => numbers.format(number);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), 0);
const duration = (seconds) => (seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`);
const percent = (share) => `${100 * share}%`;
const showSetting = ([name, value]) => `${name}=${value}`;
const has = (variant, status) => (status === "spills" ? variant.spills > 0 : variant.status === status);

function make(spec, children = [], { style, ...properties } = {}) {
  const [tag, ...classes] = spec.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  Object.assign(element.style, style);
  element.append(...[children].flat().filter((child) => child || child === 0));
  return element;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return [...groups.values()];
}

// Draws `step` items at a time, which keeps the page fast at any size.
function paged(items, step, draw, into = make("div")) {
  let drawn = 0;
  const more = make("button.more", [], { onclick: next });
  function next() {
    into.append(...items.slice(drawn, drawn + step).map((item, at) => draw(item, drawn + at)));
    drawn += step;
    more.hidden = drawn >= items.length;
    more.textContent = `Show more (${count(items.length - drawn)} left)`;
  }
  next();
  return [into, more];
}

function pagedTable(headings, items, step, draw) {
  const [body, more] = paged(items, step, draw, make("tbody"));
  return [make("table", [make("thead", make("tr", headings)), body]), more];
}

function show(id, needed, draw) {
  byId(id).hidden = !needed;
  byId(id).lastElementChild.replaceChildren(...(needed ? draw() : []));
}

const lane = (label, marks, note) =>
  make("div.lane", [make("span", label, { title: label }), make("div.track", marks), make("span", note)]);
const stack = (parts) => make("div.stack", parts.map(([tone, size]) => make(`i.${tone}`, [], { style: { flexGrow: size } })));
const tally = (variants, statuses) =>
  statuses.map((status) => [status, sum(variants, (v) => has(v, status))]).filter(([, number]) => number);

function drawGrid(variants) {
  const targets = data.targets.map((target) => target.name).filter((name) => variants.some((v) => v.target === name));
  const rows = groupBy(variants, (v) => `${v.entry} ${v.kernel}`);
  const failing = new Set(rows.filter((row) => row.some((v) => v.status === "failed")));
  rows.sort((a, b) => failing.has(b) - failing.has(a));
  const cell = (group) => {
    if (!group.length) return make("td.faint", "–");
    const words = tally(group, [...STATUSES, "spills"]).map(([status, number]) =>
      make(`span.toned.${status}`, `${count(number)} ${status === "spills" ? "spilling" : status}`));
    const onclick = () => filterBy({ entry: group[0].entry, target: group[0].target });
    return make("td", make("button", [...words, stack(tally(group, STATUSES))], { onclick }));
  };
  return pagedTable(["", ...targets].map((name) => make("th", name)), rows, 40, (row) =>
    make("tr", [
      make("th", [row[0].entry, " ", make("small", row[0].kernel)]),
      ...targets.map((name) => cell(row.filter((v) => v.target === name))),
    ]));
}

function drawFailures(failed) {
  failed.sort((a, b) => (b.status === "failed") - (a.status === "failed"));
  return paged(failed, 20, ({ status, failure, at, label }, place) =>
    make(`details.${status}`, [
      make("summary", [make("span.toned", failure.headline), make("code", at ?? label)]),
      make("pre", failure.text),
      failure.log && make("details", [make("summary", "Log"), make("pre", failure.log)]),
    ], { open: place === 0 && status === "failed" }));
}

function drawUsage(compiled, field) {
  const scale = 1.02 * Math.max(1, most(compiled, (v) => v[field]), most(data.targets, (target) => target[field] ?? 0));
  return data.targets.flatMap((target) => {
    const group = compiled.filter((v) => v.target === target.name);
    const limit = target[field];
    const tone = (v) => (limit && v[field] > limit ? "failed" : field === "registers" && v.spills ? "spills" : "cached");
    const dots = groupBy(group, (v) => `${tone(v)} ${Math.round((v[field] / scale) * 150)}`).map((bin) =>
      make(`i.dot.${tone(bin[0])}`, [], {
        title: `${count(bin[0][field])}: ${bin[0].entry} ${bin[0].label}${bin.length > 1 ? `, and ${count(bin.length - 1)} near it` : ""}`,
        style: { left: percent(bin[0][field] / scale), width: `${Math.min(16, 8 + Math.log2(bin.length))}px` },
      }));
    const room = make("i.room", [], { style: { width: percent((limit ?? scale) / scale) } });
    const line = limit && make("i.limit", [], { style: { left: percent(limit / scale) } });
    const peak = most(group, (v) => v[field]);
    const note = [make(limit && peak > limit ? "b.toned.failed" : "span", count(peak)), limit && ` of ${count(limit)}`];
    return group.length ? [lane(target.name, [room, line, ...dots], ["up to ", ...note])] : [];
  });
}

// Labels configs by the settings that differ. Settings with many values, such as a grid size, are left out.
function configLabels(variants) {
  const settings = groupBy(variants.flatMap((v) => v.config), showSetting);
  const values = groupBy(settings, ([[name]]) => name);
  const varying = values.filter((group) => group.length <= 12 && group[0].length < variants.length);
  const kept = new Set((varying.length ? varying : values.filter((group) => group.length === 1)).flat().map(([one]) => showSetting(one)));
  return (v) => v.config.map(showSetting).filter((setting) => kept.has(setting)).join(" ") || "(no config)";
}

function merged(spans) {
  const runs = [];
  for (const { low, high } of spans.sort((a, b) => a.low - b.low)) {
    const last = runs.at(-1);
    if (last && low <= last.high + 1) last.high = Math.max(last.high, high);
    else runs.push({ low, high });
  }
  return runs;
}

function drawRanges(shaped) {
  const spans = shaped.flatMap((v) => v.ranges.map(([rest, low, high]) => ({ v, rest, low, high: high ?? Infinity })));
  const reach = most(spans, (span) => (span.high === Infinity ? 4 * span.low : span.high));
  const powers = Math.max(1, Math.ceil(Math.log2(reach)));
  const place = (number) => Math.min(1, Math.log2(Math.max(1, number)) / powers);
  const text = ({ low, high }) => (low === high ? `${low}` : `${low}..${high === Infinity ? "" : high}`);
  const ticks = Array.from({ length: powers + 1 }, (_, power) => power)
    .filter((power) => power % Math.ceil(powers / 8) === 0)
    .map((power) => make("span.tick", count(2 ** power), { style: { left: percent(power / powers) } }));
  const bar = (run, tone) => {
    const [left, right] = [place(run.low - 1), place(run.high)];
    return make(`i.bar.${tone}`, [], { title: text(run), style: { left: percent(left), width: percent(right - left) } });
  };
  const charts = groupBy(spans, ({ v, rest }) => `${v.entry} ${v.kernel} ${v.target} ${rest}`).map((group) => {
    const label = configLabels([...new Set(group.map((span) => span.v))]);
    const tone = (v) => (v.failure ? v.status : "cached");
    const configs = groupBy(group.sort((a, b) => a.low - b.low), ({ v }) => `${tone(v)} ${label(v)}`);
    return { ...group[0], lanes: configs.map((same) => ({ label: label(same[0].v), tone: tone(same[0].v), runs: merged(same) })) };
  });
  const alike = groupBy(charts, ({ v, rest, lanes }) => JSON.stringify([v.entry, v.kernel, rest, lanes]));
  return [lane("", ticks, ""), ...paged(alike, 4, (group) => {
    const [{ v, rest, lanes }] = group;
    const targets = group.map((chart) => chart.v.target).join(", ");
    return make("div", [
      make("h3", [`${v.entry} on ${targets} `, make("small", `by ${v.variable}${rest && `, at ${rest}`}`)]),
      ...paged(lanes, 12, ({ label, tone, runs }) =>
        lane(label, runs.map((run) => bar(run, tone)), runs.length > 2 ? `${count(runs.length)} ranges` : runs.map(text).join(", "))),
    ]);
  })];
}

function drawTime(variants) {
  const phases = Object.entries(data.phases);
  const timed = variants.filter((v) => v.seconds);
  const bars = (title, rows) => {
    rows.sort((a, b) => b[1] - a[1]);
    const draw = ([label, seconds]) =>
      lane(label, make("i.bar.built", [], { style: { width: percent(seconds / rows[0][1]) } }), duration(seconds));
    return rows.length > 0 && make("div", [make("h3", title), ...paged(rows, 6, draw)]);
  };
  const groups = groupBy(timed, (v) => `${v.entry} ${v.target}`);
  const total = (group) => sum(group, (v) => v.seconds);
  return [
    stack(phases.map(([name, seconds]) => [name, 1000 * seconds])),
    make("div", phases.map(([name, seconds]) => make(`span.toned.${name}`, `${name} ${duration(seconds)}`))),
    make("div.columns", [
      bars(["Compiles ", make("small", `${duration(total(timed))} over all jobs`)],
        groups.map((group) => [`${group[0].entry} on ${group[0].target} (${count(group.length)})`, total(group)])),
      bars("Slowest variants", timed.map((v) => [`${v.entry} on ${v.target} ${v.label}`, v.seconds])),
    ]),
  ];
}

const TEXTS = { entry: "Entry", target: "Target", status: "Status", label: "Config" };
const FIGURES = { lds: "LDS", registers: "Registers", spills: "Spills", occupancy: "Occupancy", size: "Size", seconds: "Seconds" };
const order = { field: null, sign: 1 };
const natural = new Intl.Collator("en", { numeric: true }).compare;

function drawVariants(variants) {
  const { field, sign } = order;
  const compare = field in TEXTS ? (a, b) => natural(a[field], b[field]) : (a, b) => (a[field] ?? -1) - (b[field] ?? -1);
  const sorted = field ? [...variants].sort((a, b) => sign * compare(a, b)) : variants;
  const headings = Object.entries({ ...TEXTS, ...FIGURES }).map(([name, title]) => {
    const onclick = () => {
      Object.assign(order, { field: name, sign: name === field ? -sign : name in TEXTS ? 1 : -1 });
      show("variants", true, () => drawVariants(variants));
      byId(`by-${name}`).focus({ preventScroll: true });
    };
    const ariaSort = name !== field ? null : sign > 0 ? "ascending" : "descending";
    return make(name in TEXTS ? "th" : "th.number", make("button", title, { id: `by-${name}`, onclick }), { ariaSort });
  });
  return pagedTable(headings, sorted, 100, (v) =>
    make("tr", [
      make("td", [v.entry, make("small", v.id ?? v.object)]),
      make("td", v.target),
      make(`td.toned.${v.status}`, v.status),
      make("td", [make("code", v.label), v.shapes && make("small", v.shapes), v.rows && make("small", v.rows)]),
      ...Object.keys(FIGURES).map((name) =>
        make(name === "spills" && v.spills ? "td.number.toned.spills" : "td.number", v[name] == null ? "–" : count(v[name]))),
    ]));
}

function draw() {
  const [entry, target, status] = ["entry", "target", "status"].map((id) => byId(id).value);
  const words = byId("words").value.toLowerCase().split(/\s+/);
  const variants = data.variants.filter((v) =>
    (!entry || v.entry === entry) && (!target || v.target === target) && (!status || has(v, status))
    && words.every((word) => v.searched.includes(word)));
  const failed = variants.filter((v) => v.failure);
  const compiled = variants.filter((v) => v.object);
  const shaped = variants.filter((v) => v.ranges.length);
  byId("matching").textContent = `${count(variants.length)} of ${count(data.variants.length)} variants`;
  show("grid", variants.length, () => drawGrid(variants));
  show("failures", failed.length, () => drawFailures(failed));
  show("lds", compiled.length, () => drawUsage(compiled, "lds"));
  show("registers", compiled.length, () => drawUsage(compiled, "registers"));
  show("ranges", shaped.length, () => drawRanges(shaped));
  show("time", variants.length && Object.keys(data.phases).length, () => drawTime(variants));
  show("variants", variants.length, () => drawVariants(variants));
}

function filterBy(values) {
  for (const [id, value] of Object.entries(values)) byId(id).value = value;
  draw();
}

function start() {
  for (const v of data.variants) {
    v.label = `${v.config.map(showSetting).join(" ") || "(no config)"}${v.tensors && ` (${v.tensors} tensors)`}`;
    v.searched = [v.entry, v.kernel, v.target, v.label, v.shapes, v.rows, v.id, v.object, v.failure?.text].join(" ").toLowerCase();
  }
  const releases = Object.entries(data.releases);
  const counts = tally(data.variants, [...STATUSES, "spills"]);
  document.title = `${data.title} · build-farm`;
  byId("title").append(data.title);
  const failed = data.variants.some((v) => v.status === "failed") || data.problems.some(({ level }) => level === "error");
  byId("verdict").append(failed ? "failed" : releases.length ? "released" : "passed");
  byId("verdict").className = failed ? "failed" : "built";
  byId("releases").append(releases.map((pair) => pair.join("  ")).join("\n") || "No release was written.");
  const total = (spec, name, value) => make(spec, [make("dt", name), make("dd", value)]);
  const seconds = sum(Object.values(data.phases), (seconds) => seconds);
  byId("totals").append(
    total("div", "variants", count(data.variants.length)),
    ...counts.map(([status, number]) => total(`div.${status}`, status === "spills" ? "spilling" : status, count(number))),
    ...(seconds ? [total("div", "total time", duration(seconds))] : []));
  const choices = {
    entry: new Set(data.variants.map((v) => v.entry)),
    target: data.targets.map((target) => target.name),
    status: counts.map(([status]) => status),
  };
  for (const [id, values] of Object.entries(choices)) byId(id).append(...[...values].map((value) => new Option(value, value)));
  show("coverage", data.coverage.length, () => paged(data.coverage, 10, (text) => make("pre", text)));
  show("problems", data.problems.length, () => paged(data.problems, 10, ({ level, text }) => make(`pre.${level}`, text)));
  byId("filters").hidden = !data.variants.length;
  byId("filters").oninput = draw;
  byId("clear").onclick = () => filterBy({ words: "", entry: "", target: "", status: "" });
  draw();
}

start();
