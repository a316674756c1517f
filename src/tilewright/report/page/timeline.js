// The timeline's view: zooming, panning, and its links to the source.

const HINT =
  "Ctrl + scroll or double-click to zoom, and loops unfold. Drag to pan. Click for the line.";
const DRAG_PX = 4;
/** A bar this wide shows its name. */
const NAMED_PX = 40;

class Timeline {
  #isWaiting = false;
  #drag = null;

  constructor() {
    this.canvas = byId("timeline").querySelector("canvas");
    byId("legend").append(
      ...FAMILY_NAMES.map((name) => element("span", swatch(`var(--${name})`), name)),
      element("span", swatch("var(--critical)", "i.swatch.line"), "critical path"),
    );
    byId("zoom-in").onclick = () => this.zoom(0.4);
    byId("zoom-out").onclick = () => this.zoom(2.5);
    byId("zoom-fit").onclick = () => this.look(0, this.total);
    byId("only-critical").onchange = () => this.redraw();
    matchMedia("(prefers-color-scheme: dark)").onchange = () => {
      this.painter.colors.clear();
      this.redraw();
    };
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
    this.canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    addEventListener("keydown", (event) => this.onKey(event));
    this.canvas.onpointerdown = (event) => this.onPress(event);
    this.canvas.onpointermove = (event) => this.onMove(event);
    this.canvas.onpointerup = (event) => this.onRelease(event);
    this.canvas.onpointercancel = () => (this.#drag = null);
    this.canvas.onpointerleave = (event) => showTooltip(event, null);
    this.canvas.ondblclick = (event) => this.onDoubleClick(event);
  }

  show(analysis, selection) {
    const root = analysis.timeline;
    if (!root.rows) arrange(root, analysis.kernel_numbers);
    Object.assign(this, { analysis, selection, root, total: root.end_ns || 1 });
    this.painter = new Painter(this.canvas, analysis);
    selection.follow((place, origin) => this.onChoice(place, origin));
    this.onChoice(null);
    this.look(0, this.total);
    this.draw();
  }

  look(from, length) {
    // Past 13 digits, a double cannot tell the pixels apart.
    this.length = clamp(length, Math.min(this.total, Math.max(1, from * 1e-12)), this.total);
    this.from = clamp(from, 0, this.total - this.length);
    this.redraw();
  }

  /** `anchor` is the point that stays, from 0 at the left to 1 at the right. */
  zoom(factor, anchor = 0.5) {
    const fixed = this.from + anchor * this.length;
    this.look(this.from, this.length * factor);
    this.look(fixed - anchor * this.length, this.length);
  }

  pan(pixels) {
    this.look(this.from + (pixels * this.length) / this.painter.width, this.length);
  }

  redraw() {
    if (this.#isWaiting) return;
    this.#isWaiting = true;
    requestAnimationFrame(() => {
      this.#isWaiting = false;
      this.draw();
    });
  }

  draw() {
    this.scene = new Scene(this.root, this.from, this.from + this.length, this.painter.width);
    this.painter.paint(this.scene, this.selection.place, byId("only-critical").checked);
    byId("range").textContent = `Showing ${showTime(this.length)} of ${showTime(this.root.end_ns)}`;
  }

  onChoice(place, origin) {
    const path = place && findBar(this.root, place);
    const absent = place && !path ? " takes no time of its own" : "";
    const name = path && (place.op || place.group !== undefined) ? `${path.at(-1).name} · ` : "";
    byId("selection").textContent = place ? name + showPlace(place) + absent : HINT;
    if (path && origin !== this) {
      const leastPx = name ? NAMED_PX : 6;
      const isSeen = (box) => isChosen(box.bar, place) && box.right - box.left > leastPx;
      if (!this.scene.boxes.some(isSeen)) this.reveal(path);
      if (name) byId("timeline").scrollIntoView({ block: "nearest" });
    }
    this.redraw();
  }

  /** Zooms to the last bar of a path, far enough for the loops around it to unfold. */
  reveal(path) {
    const bar = path.at(-1);
    const { width } = this.painter;
    const loops = path.slice(0, -1).filter((outer) => outer.trips);
    const limits = loops.map((loop) => (loop.stride_ns * width) / unfoldingWidth(loop) / 2);
    const context = loops.length ? 2.5 * loops.at(-1).tripNs : Infinity;
    const close = least([(duration(bar) * width) / NAMED_PX, context, ...limits]);
    const length = bar.lane ? close : Math.min(close, 1.2 * duration(bar));
    const start = bar.start_ns - Math.max(0, length - duration(bar)) / 2;
    this.look(start, length);
  }

  anchor(event) {
    return clamp((event.offsetX - GUTTER) / this.painter.width, 0, 1);
  }

  onWheel(event) {
    const unit = event.deltaMode ? 30 : 1;
    if (event.ctrlKey || event.metaKey) {
      this.zoom(Math.exp(clamp(event.deltaY * unit * 0.01, -0.5, 0.5)), this.anchor(event));
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.pan((event.deltaX || event.deltaY) * unit);
    } else {
      return;
    }
    event.preventDefault();
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    // Lists and the source scroll by the arrows, and the file picker takes every key.
    const isOurs = [this.canvas, document.body].includes(event.target);
    if (event.target.tagName === "SELECT" || (event.key.startsWith("Arrow") && !isOurs)) return;
    if (["+", "=", "w"].includes(event.key)) this.zoom(0.6);
    else if (["-", "s"].includes(event.key)) this.zoom(1 / 0.6);
    else if (["ArrowLeft", "a"].includes(event.key)) this.pan(-100);
    else if (["ArrowRight", "d"].includes(event.key)) this.pan(100);
    else if (event.key === "0") this.look(0, this.total);
    else return;
    event.preventDefault();
  }

  onPress(event) {
    if (event.button) return;
    this.#drag = { x: event.clientX, hasMoved: false };
    this.canvas.setPointerCapture(event.pointerId);
  }

  onMove(event) {
    const drag = this.#drag;
    if (drag && (drag.hasMoved || Math.abs(event.clientX - drag.x) > DRAG_PX)) {
      this.pan(drag.x - event.clientX);
      this.#drag = { x: event.clientX, hasMoved: true };
      showTooltip(event, null);
      return;
    }
    const found = this.painter.find(event.offsetX, event.offsetY);
    this.canvas.classList.toggle("pointing", Boolean(found?.box || found?.storage));
    showTooltip(event, found && this.describe(found));
  }

  onRelease(event) {
    if (this.#drag && !this.#drag.hasMoved) {
      const found = this.painter.find(event.offsetX, event.offsetY);
      this.selection.choose(found?.box?.bar ?? found?.storage?.peak, this);
    }
    this.#drag = null;
  }

  onDoubleClick(event) {
    const box = this.painter.find(event.offsetX, event.offsetY)?.box;
    const length = box && 1.04 * duration(box.bar);
    if (box && length < 0.9 * this.length) this.look(box.start - 0.02 * duration(box.bar), length);
    else this.zoom(0.2, this.anchor(event));
  }

  describe({ box, storage, most, fewest, lane, shares }) {
    if (storage) {
      const range = (fewest < most ? `${showBytes(fewest)} to ` : "") + showBytes(most);
      return [`${range} live in ${storage.name}`, "Click for the line of the peak"];
    }
    if (lane) {
      const parts = shares.map((share, at) => share && `${FAMILY_NAMES[at]} ${showShare(share)}`);
      return [
        `Time in flight in the ${lane} lane`,
        parts.filter(Boolean).join(", "),
        "Zoom in for its ops",
      ];
    }
    const { bar, start, trip, isFolded } = box;
    const kernel = kernelOf(this.analysis, bar);
    return [
      `${bar.name} · ${showPlace(bar)}`,
      `${showTime(duration(bar))}, from ${showTime(start)}`,
      bar.trips && `${showTrips(bar.trips)} trips, one every ${showTime(bar.stride_ns)}`,
      trip && `In trip ${showWhole(trip.index + 1)} of ${trip.loop.name}`,
      ...(kernel ? kernelFacts(kernel) : []),
      box.isCritical ? "On the critical path" : "Off the critical path",
      isFolded && (bar.trips ? "Zoom in to unfold it" : "Spelled out where it first runs"),
    ];
  }
}
