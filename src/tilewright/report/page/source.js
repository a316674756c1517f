// The user's source, with each line's cost beside it.

const LINE_HEIGHT = 19;
const CHUNK_LINES = 100;
const EAGER_CHUNKS = 10;
const TOKENS = {
  comment: /#.*/,
  string: /"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'/,
  keyword:
    /\b(?:def|class|return|for|in|with|as|if|elif|else|import|from|and|or|not)\b|(?<=^\s{0,40})@\w+/,
  number: /\b\d[\d_]*\.?\d*(?:e[+-]?\d+)?/,
};
const GROUPS = Object.values(TOKENS).map((pattern) => `(${pattern.source})`);
const TOKEN = new RegExp(GROUPS.join("|"), "m");
/** A split at tokens gives these in turn: plain text, which has no kind, and then each group. */
const KINDS = [null, ...Object.keys(TOKENS)];

/** Each line as [kind, text] pieces. */
function tokenize(lines) {
  const result = [[]];
  for (const [at, piece] of lines.join("\n").split(TOKEN).entries()) {
    piece?.split("\n").forEach((part, breaks) => {
      if (breaks) result.push([]);
      result.at(-1).push([KINDS[at % KINDS.length], part]);
    });
  }
  return result;
}

/** A row for each line that the page holds, and one with no `line` for each gap between them. */
const rowsOf = ({ blocks }) =>
  blocks.flatMap(({ first, lines }, at) => [
    ...(at ? [{}] : []),
    ...tokenize(lines).map((tokens, row) => ({ line: first + row, tokens })),
  ]);

class Source {
  constructor(sources, analysis, selection) {
    Object.assign(this, { sources, analysis, selection });
    this.slowest = greatest(analysis.lines.map((line) => timeOf(line)));
    this.listing = element("div.listing");
    const options = sources.map(({ file }) => element("option", file));
    this.picker = element("select", { "aria-label": "File" }, options);
    this.picker.onchange = () => this.open(sources[this.picker.selectedIndex]);
    const name = sources.length > 1 ? this.picker : muted(sources[0]?.file);
    byId("source").replaceChildren(heading("Source", name), this.listing);
    selection.follow((place, origin) => place && origin !== this && this.scrollTo(place));
    const costliest = analysis.lines.find((line) => timeOf(line) === this.slowest);
    this.scrollTo(costliest ?? analysis.timeline);
  }

  /** Lines come in chunks. Those of a long file are filled as they come near the view. */
  open(source) {
    const own = (things) => things.filter(({ file }) => file === source.file);
    this.source = source;
    this.picker.selectedIndex = this.sources.indexOf(source);
    this.costs = new Map(own(this.analysis.lines).map((cost) => [cost.line, cost]));
    this.advice = own(this.analysis.advice);
    source.rows ??= rowsOf(source);
    this.watcher?.disconnect();
    this.watcher = new IntersectionObserver(
      (changes) => changes.forEach((change) => change.isIntersecting && this.fill(change.target)),
      { root: this.listing, rootMargin: "400px" },
    );
    this.chunks = [];
    for (let first = 0; first < source.rows.length; first += CHUNK_LINES) {
      const height = `${Math.min(CHUNK_LINES, source.rows.length - first) * LINE_HEIGHT}px`;
      this.chunks.push(element("div", { style: { height } }));
      this.watcher.observe(this.chunks.at(-1));
    }
    this.chunks.slice(0, EAGER_CHUNKS).forEach((chunk) => this.fill(chunk));
    const counts = ["FLOPs", "read", "written"].map((name) => element("span.extra", name));
    const names = [element("span", "time"), ...counts, element("span", "line")];
    this.listing.replaceChildren(element("div.row.names", names), element("div", this.chunks));
  }

  fill(chunk) {
    if (chunk.firstChild) return;
    const first = this.chunks.indexOf(chunk) * CHUNK_LINES;
    const rows = this.source.rows.slice(first, first + CHUNK_LINES);
    chunk.append(...rows.map((row) => (row.line ? this.row(row) : element("div.gap"))));
    chunk.style.height = "";
  }

  row({ line, tokens }) {
    const cost = this.costs.get(line) ?? {};
    const count = (value, show) =>
      element("span.extra", value && SIGNS[cost.precision] + show(value));
    const time = element("span.time", timeOf(cost) && showTime(timeOf(cost)));
    time.style.setProperty("--share", `${(100 * timeOf(cost)) / this.slowest || 0}%`);
    const advice = this.advice.filter((item) => item.lines.includes(line));
    const mark = element("span.mark", advice.length && "●");
    mark.classList.add(...advice.map((item) => item.severity));
    const remarks = advice.flatMap((item) => [item.message, item.help]);
    const code = tokens.map(([kind, text]) => (kind ? element(`span.${kind}`, text) : text));
    const row = element(
      "div.row",
      { "data-line": line },
      time,
      count(cost.flops, showCount),
      count(cost.gmem_read_bytes, showBytes),
      count(cost.gmem_write_bytes, showBytes),
      element("span", String(line)),
      advice.length ? withTooltip(mark, remarks) : mark,
      element("code", code),
    );
    this.selection.link(row, { file: this.source.file, line }, this);
    if (!this.costs.has(line)) row.removeAttribute("tabindex");
    return row;
  }

  /** Brings a line into the part of the listing that is on the screen. */
  scrollTo({ file, line }) {
    const source = this.sources.find((candidate) => candidate.file === file);
    if (!source) return;
    if (source !== this.source) this.open(source);
    const at = source.rows.findIndex((row) => row.line === line);
    if (at < 0) return;
    const chunk = this.chunks[Math.floor(at / CHUNK_LINES)];
    this.fill(chunk);
    const { top, height } = this.listing.getBoundingClientRect();
    const seen = clamp(innerHeight - top, 4 * LINE_HEIGHT, height);
    const offset = chunk.children[at % CHUNK_LINES].getBoundingClientRect().top - top;
    if (offset < LINE_HEIGHT || offset > seen - 2 * LINE_HEIGHT) {
      this.listing.scrollTop += offset - Math.floor(seen / 2 / LINE_HEIGHT) * LINE_HEIGHT;
    }
  }
}
