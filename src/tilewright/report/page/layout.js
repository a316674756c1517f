// Gives each bar of the timeline its row, and sums up what a folded bar must show.
//
// The timeline has a band for calls and loops, then one for each lane. Rows are settled once,
// on the folded tree, so that nothing jumps while the view moves.

const LANES = ["copy", "compute", "link"];
const BANDS = ["program", ...LANES];
const MOST_LANE_ROWS = 4;
const MOST_TRIPS_AT_ONCE = 4;
const ROUNDING_NS = 0.01;

const FAMILIES = {
  matmul: /matmul|conv|mma/,
  reduce: /reduce|softmax|norm|argm|topk|cumsum/,
  move:
    /^(load|store|reshard|insert|gather|scatter|index_|concat|repeat|permute|fill|iota|assemble)/,
  collective: /^all_/,
  launch: /^launch$/,
  elementwise: /^/,
};
const FAMILY_NAMES = Object.keys(FAMILIES);
const LANE_FAMILIES = { copy: "move", link: "collective" };

const familyOf = (op, lane) =>
  FAMILY_NAMES.findIndex((name) =>
    lane in LANE_FAMILIES ? name === LANE_FAMILIES[lane] : FAMILIES[name].test(op),
  );
const kernelOf = (analysis, bar) => analysis.kernels[analysis.kernel_numbers[bar.kernel]];
const duration = (bar) => bar.end_ns - bar.start_ns;

/**
 * Adds to each bar, for each band: `rows`, how many it needs; `row`, its first, counted from its
 * trip's; `tripRows` and `ways`, the rows of one trip and how many trips lie side by side.
 * `busy[lane][family]` is the time in such ops, and `floor` the fewest live bytes. `group` is the
 * number of the kernel that it is in, where kernels that are alike count as one.
 */
function arrange(bar, kernelNumbers, group) {
  bar.group = kernelNumbers[bar.kernel] ?? group;
  if (bar.kind === "launch") bar.lane = "compute";
  bar.busy = LANES.map(() => FAMILY_NAMES.map(() => 0));
  bar.rows = BANDS.map((band) => Number(band === (bar.lane ?? "program")));
  bar.row = BANDS.map(() => 0);
  bar.floor = bar.live;
  if (bar.lane) {
    bar.family = familyOf(bar.ops ?? bar.name, bar.lane);
    bar.op ??= bar.name;
    bar.busy[LANES.indexOf(bar.lane)][bar.family] = duration(bar);
    return;
  }
  for (const child of bar.children) {
    arrange(child, kernelNumbers, bar.group);
    bar.floor = bar.floor.map((size, at) => Math.min(size, child.floor[at]));
    bar.busy.forEach((times, lane) => {
      child.busy[lane].forEach((ns, family) => (times[family] += ns * (bar.trips ?? 1)));
    });
  }
  bar.tripNs = Math.max(0, greatest(bar.children.map((child) => child.end_ns)) - bar.start_ns);
  bar.tripRows = [];
  bar.ways = [];
  BANDS.forEach((_, band) => stack(bar, band));
}

function stack(bar, band) {
  const members = bar.children.filter((child) => child.rows[band]);
  members.sort((a, b) => a.start_ns - b.start_ns);
  const freeFrom = [];
  for (const child of members) {
    const rows = child.rows[band];
    const isTaken = (row) => freeFrom.slice(row, row + rows).some((ns) => ns > child.start_ns);
    let row = 0;
    while (isTaken(row) && !(band && row + rows >= MOST_LANE_ROWS)) row += 1;
    child.row[band] = row;
    for (let at = row; at < row + rows; at++) freeFrom[at] = child.end_ns - ROUNDING_NS;
  }
  let ways = 1;
  if (bar.stride_ns && members.length) {
    const used = greatest(members.map((child) => child.end_ns)) - members[0].start_ns;
    ways = clamp(Math.ceil((used - ROUNDING_NS) / bar.stride_ns), 1, MOST_TRIPS_AT_ONCE);
  }
  bar.tripRows[band] = freeFrom.length;
  bar.ways[band] = ways;
  const rows = bar.rows[band] + ways * freeFrom.length;
  bar.rows[band] = band ? Math.min(rows, MOST_LANE_ROWS) : rows;
}

/** A bar that holds others stands for them, unless one op or one kernel among them is chosen. */
function isChosen(bar, place) {
  if (!isAt(bar, place)) return false;
  if (place.op) return Boolean(bar.op);
  return bar.kind !== "launch" && (place.group === undefined || bar.group !== undefined);
}

/** The bars from the root down to the longest one that is chosen, or null. */
function findBar(bar, place) {
  if (isChosen(bar, place)) return [bar];
  let best = null;
  for (const child of bar.children ?? []) {
    const path = findBar(child, place);
    if (path && (!best || duration(path.at(-1)) > duration(best.at(-1)))) best = path;
  }
  return best && [bar, ...best];
}
