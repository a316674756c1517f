// What one view of the timeline shows. Its cost follows the width of the view, never the trips.

const LEAST_BAR_PX = 2;
const LEAST_TRIP_PX = 28;
const MOST_BARS_PER_PX = 20;

/** The pixels that one trip of a loop needs before it unfolds. */
const unfoldingWidth = (loop) => Math.max(LEAST_TRIP_PX, loop.children.length / MOST_BARS_PER_PX);

class Scene {
  /** The bars wide enough to draw, each with its place and the trip that it is in. */
  boxes = [];
  /** Where trips begin, each as {row, x}. */
  seams = [];

  constructor(root, from, to, width) {
    Object.assign(this, { from, to, width, scale: width / (to - from) });
    const columns = (value) => new Float64Array(width).fill(value);
    /** For the rest: the share of each pixel's time that each lane spends on each family. */
    this.mix = LANES.map(() => FAMILY_NAMES.map(() => columns(0)));
    this.most = root.live.map(() => columns(-1));
    this.fewest = root.live.map(() => columns(Infinity));
    const origin = BANDS.map(() => 0);
    this.visit(root, 0, origin, root.end_ns, null);
    this.most.forEach((most, at) => this.bridge(most, this.fewest[at]));
  }

  x(ns) {
    return (ns - this.from) * this.scale;
  }

  visit(bar, shift, origin, limit, trip) {
    const start = bar.start_ns + shift;
    const end = Math.min(limit, bar.end_ns + shift);
    if (end <= this.from || start >= this.to || end <= start) return;
    const left = Math.max(-2, this.x(start));
    const right = Math.min(this.width + 2, this.x(end));
    if ((end - start) * this.scale < LEAST_BAR_PX) {
      this.blend(bar, left, right);
      this.hold(bar, left, right);
      return;
    }
    const rows = origin.map((row, band) => row + bar.row[band]);
    const band = BANDS.indexOf(bar.lane ?? "program");
    const row = band ? rows[band] % MOST_LANE_ROWS : rows[band];
    const isFolded = bar.trips ? bar.stride_ns * this.scale < unfoldingWidth(bar) : bar.folded;
    const isCritical = bar.critical && !(bar.hidden_later && trip.index);
    this.boxes.push({ bar, band, row, left, right, start, trip, isFolded, isCritical });
    if (isFolded) this.blend(bar, left, right);
    if (isFolded || bar.lane) this.hold(bar, left, right);
    else this.unfold(bar, shift, rows, end, trip);
  }

  unfold(bar, shift, rows, end, outerTrip) {
    const start = bar.start_ns + shift;
    const stride = bar.stride_ns ?? 0;
    const first = stride && Math.max(0, Math.floor((this.from - start - bar.tripNs) / stride));
    const visible = stride && Math.ceil((this.to - start) / stride) - first;
    for (let at = 0; at <= visible && first + at < (bar.trips ?? 1); at++) {
      const index = first + at;
      const origin = rows.map((row, band) => row + (index % bar.ways[band]) * bar.tripRows[band]);
      origin[0] += 1;
      if (index) this.seams.push({ row: rows[0], x: this.x(start + index * stride) });
      const trip = stride ? { loop: bar, index } : outerTrip;
      for (const child of bar.children)
        this.visit(child, shift + index * stride, origin, end, trip);
    }
  }

  blend(bar, left, right) {
    const [first, stop] = [Math.max(0, Math.floor(left)), Math.min(this.width, Math.ceil(right))];
    for (let lane = 0; lane < LANES.length; lane++) {
      for (let family = 0; family < FAMILY_NAMES.length; family++) {
        const share = bar.busy[lane][family] / duration(bar);
        for (let x = first; share && x < stop; x++) {
          this.mix[lane][family][x] += share * (Math.min(right, x + 1) - Math.max(left, x));
        }
      }
    }
  }

  hold(bar, left, right) {
    const [first, stop] = [Math.max(0, Math.floor(left)), Math.min(this.width, Math.ceil(right))];
    for (let at = 0; at < bar.live.length; at++) {
      for (let x = first; x < stop; x++) {
        this.most[at][x] = Math.max(this.most[at][x], bar.live[at]);
        this.fewest[at][x] = Math.min(this.fewest[at][x], bar.floor[at]);
      }
    }
  }

  /** Where no op runs, memory stays as it was. */
  bridge(most, fewest) {
    for (let x = 0; x < this.width; x++) {
      if (most[x] < 0) most[x] = fewest[x] = x && most[x - 1];
    }
  }
}
