// Draws a scene on the canvas, and says what lies at a point of it.

const GUTTER = 96;
const AXIS_HEIGHT = 22;
const ROW_HEIGHT = 19;
const LEAST_LANE_HEIGHT = 36;
const LANE_ROW_HEIGHT = 13;
const MEMORY_HEIGHT = 34;
const BAND_GAP = 8;

class Painter {
  constructor(canvas, analysis) {
    Object.assign(this, { canvas, analysis, pen: canvas.getContext("2d"), colors: new Map() });
    let top = AXIS_HEIGHT;
    const strip = (name, height, rows = 1) => {
      const placed = { name, top, height, rowHeight: height / rows };
      top += height && height + BAND_GAP;
      return placed;
    };
    this.bands = analysis.timeline.rows.map((rows, band) => {
      const laneHeight = rows && Math.max(LEAST_LANE_HEIGHT, rows * LANE_ROW_HEIGHT);
      return strip(BANDS[band], band ? laneHeight : rows * ROW_HEIGHT, rows);
    });
    this.storages = analysis.storages.map((name) => ({
      ...strip(name, MEMORY_HEIGHT),
      peak: analysis.peaks.find((peak) => peak.memory_level === name),
    }));
    this.height = top - BAND_GAP + 1;
    canvas.style.height = `${this.height}px`;
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - GUTTER);
  }

  paint(scene, chosen, dimsOthers) {
    const { canvas, pen } = this;
    this.scene = scene;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(this.height * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    pen.textBaseline = "middle";
    this.names();
    pen.translate(GUTTER, 0);
    pen.beginPath();
    pen.rect(0, 0, scene.width, this.height);
    pen.clip();
    this.axis();
    LANES.forEach((_, lane) => this.mix(lane));
    for (const box of scene.boxes) this.box(box, dimsOthers && !box.isCritical);
    for (const { row, x } of scene.seams) {
      this.fill("muted", x - 1, this.bands[0].top + (row + 1) * ROW_HEIGHT - 5, 1, 4);
    }
    for (const box of scene.boxes) if (isChosen(box.bar, chosen)) this.outline(box);
    this.storages.forEach((storage, at) => this.memory(storage, at));
  }

  /** A colour of the style sheet, in the present scheme. A pen cannot read `light-dark()`. */
  color(name) {
    if (!this.colors.has(name)) {
      this.canvas.style.color = `var(--${name})`;
      this.colors.set(name, getComputedStyle(this.canvas).color);
    }
    return this.colors.get(name);
  }

  fill(color, x, y, width, height, alpha = 1) {
    this.pen.globalAlpha = alpha;
    this.pen.fillStyle = this.color(color);
    this.pen.fillRect(x, y, width, height);
    this.pen.globalAlpha = 1;
  }

  text(color, text, x, y) {
    this.pen.fillStyle = this.color(color);
    this.pen.fillText(text, x, y);
  }

  names() {
    for (const { name, top, height, peak } of [...this.bands, ...this.storages]) {
      if (!height) continue;
      this.text("ink", peak ? `live ${name}` : name, 0, top + 9);
      const color = peak?.fits ? "muted" : "critical";
      if (peak) this.text(color, `peak ${showBytes(peak.peak_bytes)}`, 0, top + 23);
      if (name !== "program") this.fill("rule", GUTTER, top + height, this.scene.width, 1);
    }
  }

  axis() {
    const { from, to, width } = this.scene;
    const rough = ((to - from) / width) * 110;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const size = clamp(Math.floor(Math.log10(to) / 3), 0, 3);
    const digits = clamp(3 * size - Math.floor(Math.log10(step) + 1e-9), 0, 15);
    const every = digits > 8 ? 2 : 1;
    for (let tick = Math.ceil(from / step); tick * step < to; tick++) {
      const x = Math.round(this.scene.x(tick * step));
      const label = `${((tick * step) / 1000 ** size).toFixed(digits)} ${TIME_UNITS[size]}`;
      this.fill("rule", x, 2, 1, this.height);
      if (tick % every || x + this.pen.measureText(label).width + 5 > width) continue;
      this.text("muted", tick ? label : "0", x + 5, 10);
    }
  }

  rectangle({ band, row, left, right }) {
    const { top, rowHeight } = this.bands[band];
    return [left, top + row * rowHeight, Math.max(1, right - left - 1), rowHeight - 1];
  }

  box(box, isDim) {
    const { bar, isFolded } = box;
    const [x, y, width, height] = this.rectangle(box);
    const frame =
      bar.trips || bar.kind === "loop" ? "loop" : bar.kind === "kernel" ? "kernel" : "frame";
    this.fill(bar.lane ? FAMILY_NAMES[bar.family] : frame, x, y, width, height, isDim ? 0.25 : 1);
    if (isFolded) {
      for (let at = 3; at < width; at += 4) this.fill("keyword", x + at, y, 1, height, 0.12);
    }
    if (box.isCritical && (bar.lane || isFolded))
      this.fill("critical", x, y + height - 2, width + 1, 2);
    const blocks = !bar.lane && kernelOf(this.analysis, bar)?.blocks;
    const times = bar.trips ? ` × ${showTrips(bar.trips)}` : "";
    const label = bar.name + (blocks > 1 ? ` of ${showWhole(blocks)} blocks` : times);
    const ink = bar.lane && !isDim ? "ink-on-ops" : "ink";
    const inset = Math.max(0, x) + 4;
    this.text(ink, this.shortened(label, x + width - inset - 2), inset, y + height / 2);
  }

  shortened(label, room) {
    if (room < 20) return "";
    const needed = this.pen.measureText(label).width;
    if (needed <= room) return label;
    const kept = Math.floor((label.length * (room - 12)) / needed);
    return kept < 3 ? "" : `${label.slice(0, kept)}…`;
  }

  outline(box) {
    const [x, y, width, height] = this.rectangle(box);
    this.pen.strokeStyle = this.color("ink");
    this.pen.lineWidth = 1.5;
    this.pen.strokeRect(x + 0.25, y + 0.25, width - 0.5, height - 0.5);
  }

  /** Starts a path of steps, with a height for each pixel. */
  steps(heights) {
    this.pen.beginPath();
    this.pen.moveTo(0, heights[0]);
    for (let x = 1; x < heights.length; x++) {
      if (Math.abs(heights[x] - heights[x - 1]) < 1e-6) continue;
      this.pen.lineTo(x, heights[x - 1]);
      this.pen.lineTo(x, heights[x]);
    }
    this.pen.lineTo(heights.length, heights.at(-1));
  }

  area(color, heights, bottom, alpha) {
    const { pen } = this;
    this.steps(heights);
    pen.lineTo(heights.length, bottom);
    pen.lineTo(0, bottom);
    Object.assign(pen, { fillStyle: this.color(color), globalAlpha: alpha });
    pen.fill();
    pen.globalAlpha = 1;
  }

  /** The families are stacked, so the highest is drawn first. */
  mix(lane) {
    const { top, height } = this.bands[1 + lane];
    let sum = new Float64Array(this.scene.width);
    const stacked = this.scene.mix[lane].map(
      (shares) => (sum = sum.map((below, x) => below + shares[x])),
    );
    for (let family = stacked.length - 1; family >= 0; family--) {
      if (!this.scene.mix[lane][family].some(Boolean)) continue;
      const heights = stacked[family].map(
        (share, x) => top + height * (1 - share / Math.max(1, sum[x])),
      );
      this.area("card", heights, top + height, 1);
      this.area(FAMILY_NAMES[family], heights, top + height, 0.65);
    }
  }

  /** The darker part is what stays live throughout a pixel's time. */
  memory({ top, height, peak }, at) {
    const color = peak.fits ? "memory" : "critical";
    const highest = Math.max(peak.peak_bytes, this.analysis.timeline.live[at], 1);
    const y = (size) => top + height - (size / highest) * (height - 2);
    const [most, fewest] = [this.scene.most[at].map(y), this.scene.fewest[at].map(y)];
    for (const heights of [most, fewest]) this.area(color, heights, top + height, 0.18);
    this.steps(most);
    Object.assign(this.pen, { strokeStyle: this.color(color), lineWidth: 1 });
    this.pen.stroke();
    if (!peak.fits) this.fill("ink", 0, y(peak.capacity_bytes), this.scene.width, 1);
  }

  /** {box}, {storage, most, fewest}, {lane, shares}, or null. */
  find(canvasX, y) {
    const x = canvasX - GUTTER;
    if (x < 0 || x >= this.scene.width) return null;
    const box = this.scene.boxes.findLast((candidate) => {
      const [left, top, width, height] = this.rectangle(candidate);
      return left <= x && x <= left + width + 1 && top <= y && y <= top + height + 1;
    });
    if (box) return { box };
    const holds = ({ top, height }) => top <= y && y < top + height;
    const column = Math.floor(x);
    const at = this.storages.findIndex(holds);
    if (at >= 0) {
      const [most, fewest] = [this.scene.most[at][column], this.scene.fewest[at][column]];
      return { storage: this.storages[at], most, fewest };
    }
    const lane = this.bands.findIndex(holds) - 1;
    const shares = this.scene.mix[lane]?.map((family) => family[column]);
    return shares?.some(Boolean) ? { lane: LANES[lane], shares } : null;
  }
}
