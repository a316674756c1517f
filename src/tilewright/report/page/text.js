// Figures as people read them, and elements. A string only ever becomes a text node.

function scaled(value, step, prefixes, unit = "") {
  let at = 0;
  while (Math.abs(value) >= 999.5 && at + 1 < prefixes.length) {
    value /= step;
    at += 1;
  }
  const digits = Math.abs(value) >= 999.5 ? showWhole(value) : Number(value.toPrecision(3));
  return `${digits} ${prefixes[at]}${unit}`.trimEnd();
}

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const showWhole = (count) => WHOLE.format(count);
const TIME_UNITS = ["ns", "µs", "ms", "s"];
const showTime = (ns) => scaled(ns, 1000, TIME_UNITS);
const showBytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const showCount = (count, unit) => scaled(count, 1000, ["", "k", "M", "G", "T", "P", "E"], unit);
const showTrips = (trips) => (Number.isInteger(trips) ? showWhole(trips) : trips.toFixed(1));
const showDims = (dims) => Object.entries(dims).map(([name, n]) => `${name} = ${showWhole(n)}`);
const showPlace = ({ file, line }) => (file ? `${file.split(/[\\/]/).pop()}:${line}` : "");
/** In a profile, what was measured. */
const timeOf = (thing) => thing.measured_ns ?? thing.predicted_ns;
const SIGNS = { exact: "", upper_bound: "≤", estimate: "≈" };
const qualified = ({ precision }, text) => `${SIGNS[precision]} ${text}`.trimStart();

function showShare(part, whole = 1) {
  const percent = whole ? (100 * part) / whole : 0;
  return percent > 0 && percent < 1 ? "<1%" : `${Math.round(percent)}%`;
}

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const greatest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const least = (values) => values.reduce((fewest, value) => Math.min(fewest, value), Infinity);
const byId = (id) => document.getElementById(id);

/** `spec` is a tag and its classes, as in "td.right". A plain object may precede the children,
 * with attributes. */
function create(namespace, spec, parts) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElementNS(namespace, tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const { style, ...attributes } = parts[0]?.constructor === Object ? parts.shift() : {};
  if (style) Object.assign(node.style, style);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of parts.flat()) if (child) node.append(child);
  return node;
}

const element = (spec, ...parts) => create("http://www.w3.org/1999/xhtml", spec, parts);
const shape = (spec, ...parts) => create("http://www.w3.org/2000/svg", spec, parts);
const muted = (text) => element("span.muted", text);
const heading = (title, note) => element("div.heading", element("h2", title), note);
const swatch = (background, spec = "i.swatch") => element(spec, { style: { background } });

/** A message in which `names` stand in backquotes. */
const withCode = (text) =>
  text.split("`").map((part, at) => (at % 2 ? element("code", part) : part));

function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", line)));
  const { width, height } = tooltip.getBoundingClientRect();
  const below = event.clientY + 16;
  tooltip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - width - 24)}px`;
  tooltip.style.top = `${below + height > innerHeight ? event.clientY - height - 10 : below}px`;
}

function withTooltip(node, lines) {
  node.addEventListener("pointermove", (event) => showTooltip(event, lines));
  node.addEventListener("pointerleave", (event) => showTooltip(event, null));
  return node;
}

function clickable(node, action) {
  node.classList.add("link");
  node.setAttribute("tabindex", 0);
  node.addEventListener("click", action);
  node.addEventListener("keydown", (event) => event.key === "Enter" && action());
  return node;
}

/** A thing has a `line` in its file, or several `lines`. Those that share a line are told apart by
 * their kernel's `group` and their `op`, where both they and the place have one. */
function isAt(thing, place) {
  if (!place) return false;
  const bothHave = (key) => thing[key] !== undefined && place[key] !== undefined;
  if (["group", "op"].some((key) => bothHave(key) && thing[key] !== place[key])) return false;
  if (thing.lines && bothHave("group")) return true;
  if (thing.file !== place.file) return false;
  return thing.lines ? thing.lines.includes(place.line) : thing.line === place.line;
}

/** Scrolls the list that holds a node, and never the page. */
function scrollWithin(node) {
  const list = node.closest(".scrolls");
  if (!list || list.querySelector(".chosen") !== node) return;
  const [outer, own] = [list, node].map((each) => each.getBoundingClientRect());
  if (own.top < outer.top + own.height || own.bottom > outer.bottom)
    list.scrollTop += own.top - outer.top - (outer.height - own.height) / 2;
}

/** The chosen line of the source, or kernel or op on it, which every view follows. */
class Selection {
  place = null;
  #listeners = [];

  follow(listener) {
    this.#listeners.push(listener);
  }

  /** `origin` is the view that was clicked, which should stay where it is. */
  choose(place, origin = null) {
    const { file, line, group, op } = place ?? {};
    this.place = file ? { file, line, group, op } : null;
    for (const listener of this.#listeners) listener(this.place, origin);
  }

  /** Makes a node choose its line when clicked, and stand out while that is chosen. */
  link(node, place, origin = null) {
    if (!place.file) return node;
    node.classList.toggle("chosen", isAt(place, this.place));
    this.follow((chosen, from) => {
      const isOn = node.classList.toggle("chosen", isAt(place, chosen));
      if (isOn && from !== node.closest(".scrolls")) scrollWithin(node);
    });
    return clickable(node, () => {
      const line = place.lines?.includes(this.place?.line) ? this.place.line : place.line;
      this.choose({ ...place, line }, origin ?? node.closest(".scrolls"));
    });
  }
}
