// Draw each element that has `data-chart` with uPlot. `views/overview.py` writes that JSON.

const HEIGHT = 190;
const FONT_SIZE = 11;
const LABEL_GAP = 22;
const SCALES = { linear: {}, log: { distr: 3 }, fromZero: { range: (plot, min, max) => [0, 1.15 * (max || 1)] } };
const charts = new Map();

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const font = (size) => `${size}px ${getComputedStyle(document.body).fontFamily}`;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function format(value) {
  if (value === null) return "";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(3)).toExponential();
  return compact.format(value);
}

class Chart {
  constructor(element) {
    this.element = element;
    this.readout = Object.assign(document.createElement("output"), { className: "readout" });
    this.observer = new ResizeObserver(() => this.plot.setSize(this.size()));
    this.observer.observe(element);
    element.addEventListener("keydown", (event) => this.moveCursor(event));
    element.addEventListener("blur", () => this.plot.setCursor({ left: -10, top: -10 }));
  }

  size() {
    return { width: this.element.clientWidth, height: HEIGHT };
  }

  update() {
    if (this.json === this.element.dataset.chart) return;
    const oldScale = this.data?.scale;
    this.json = this.element.dataset.chart;
    this.data = JSON.parse(this.json);
    const columns = [this.data.steps, this.data.values];
    if (this.data.scale === oldScale) return this.plot.setData(columns);
    this.plot?.destroy();
    this.plot = new uPlot(this.options(), columns, this.element);
    this.element.append(this.readout);
  }

  destroy() {
    this.observer.disconnect();
    this.plot.destroy();
  }

  options() {
    const axis = {
      font: font(FONT_SIZE),
      stroke: () => colour("--quiet"),
      grid: { stroke: () => colour("--line"), width: 1 },
      ticks: { show: false },
      values: (_, ticks) => ticks.map(format),
    };
    const blue = () => colour("--training");
    const wholeSteps = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((each) => each * 10 ** power));
    return {
      ...this.size(),
      padding: [18, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: { x: { time: false }, y: { ...SCALES[this.data.scale] } },
      axes: [
        { ...axis, size: 24, space: 60, incrs: wholeSteps.flat(), grid: { show: false } },
        { ...axis, size: 48, space: 32 },
      ],
      series: [{}, { stroke: blue, width: 2, points: { size: 4, fill: blue } }],
      hooks: { draw: [(plot) => this.drawMarks(plot)], setCursor: [(plot) => this.showValue(plot)] },
    };
  }

  /** Draw a line at each restart, and at each value that is not finite. */
  drawMarks(plot) {
    const { ctx, bbox, scales } = plot;
    const ratio = uPlot.pxRatio;
    const line = (step, name, dashes) => {
      const x = Math.round(plot.valToPos(Math.max(step, scales.x.min), "x", true));
      ctx.strokeStyle = ctx.fillStyle = colour(name);
      ctx.setLineDash(dashes);
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      return x;
    };
    ctx.save();
    Object.assign(ctx, { lineWidth: ratio, font: font(FONT_SIZE * ratio), textAlign: "center", textBaseline: "bottom" });
    for (const step of this.data.notFinite) line(step, "--red", []);
    let labelled = -Infinity;
    for (const { attempt, step } of this.data.restarts.filter((each) => each.step <= scales.x.max)) {
      const x = line(step, "--magenta", [4 * ratio, 3 * ratio]);
      if (Math.abs(x - labelled) < LABEL_GAP * ratio) continue;
      ctx.fillText(`#${attempt}`, x, bbox.top - 2 * ratio);
      labelled = x;
    }
    ctx.restore();
  }

  showValue({ cursor: { idx } }) {
    const { steps, values } = this.data;
    const isShown = idx !== null && idx < steps.length;
    this.readout.value = isShown ? `step ${steps[idx].toLocaleString("en")}: ${format(values[idx]) || "not finite"}` : "";
  }

  moveCursor(event) {
    const last = this.data.steps.length - 1;
    const now = this.plot.cursor.idx ?? last + 1;
    const index = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: last }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    const step = this.data.steps[Math.max(0, Math.min(last, index))];
    this.plot.setCursor({ left: this.plot.valToPos(step, "x"), top: 0 });
  }
}

/** Draw the page's new and changed charts, and release those that have left it. */
export function drawCharts() {
  for (const [element, chart] of charts) {
    if (element.isConnected) continue;
    chart.destroy();
    charts.delete(element);
  }
  for (const element of document.querySelectorAll("[data-chart]")) {
    if (!charts.has(element)) charts.set(element, new Chart(element));
    charts.get(element).update();
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const chart of charts.values()) chart.plot.redraw();
});
