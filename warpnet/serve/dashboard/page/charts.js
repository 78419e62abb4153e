// Each series is [key in a sample, label, colour].
const CHARTS = [
  {title: "Requests per second", format: amount, series: [["requests", "answered", "green"], ["errors", "errors", "red"]]},
  {title: "Tokens per second", format: amount, series: [["read", "read", "blue"], ["generated", "generated", "green"]]},
  {title: "Latency", format: duration, series: [["p50", "median", "blue"], ["p95", "95th percentile", "violet"]], scale: logScale},
  {title: "Queue", format: amount, series: [["running", "running", "green"], ["waiting", "waiting", "amber"]]},
];

// A scale is its ticks, and a function from a value to its height, from 0 to 1.
function linearScale(values) {
  const largest = Math.max(...values, 2), decade = 10 ** Math.floor(Math.log10(largest));
  const most = decade * [1, 2, 4, 6, 8, 10].find(factor => factor * decade >= largest);
  return [[0, most / 2, most], value => value / most];
}

// An embedding takes a millisecond and a long reply seconds, and one chart holds both.
function logScale(values) {
  const powers = values.length ? values.map(Math.log10) : [-2.5], low = Math.floor(Math.min(...powers));
  const span = 2 * Math.max(Math.ceil((Math.max(...powers) - low) / 2), 1);
  return [[0, span / 2, span].map(step => 10 ** (low + step)), value => (Math.log10(value) - low) / span];
}

// The stretches of points that have a value and no gap in time.
function runs(points, key) {
  const found = [];
  points.forEach((point, index) => {
    const before = points[index - 1];
    if (point[key] === null) return;
    if (!before || before[key] === null || point.at - before.at > 5) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

function drawChart(chart, points) {
  const {plot, series, format, pointer, scale = linearScale} = chart;
  const left = 44, right = plot.clientWidth, top = 10, bottom = 104, now = points.at(-1)?.at ?? 0;
  const [ticks, height] = scale(points.flatMap(point => series.map(([key]) => point[key])).filter(value => value !== null));
  const x = at => right - (right - left) * (now - at) / state.span, y = value => bottom - (bottom - top) * height(value);
  const marks = ticks.flatMap(value => [
    svg("line", {x1: left, x2: right, y1: y(value), y2: y(value)}),
    svg("text", {x: left - 7, y: y(value) + 3.5, "text-anchor": "end"}, format(value)),
  ]);
  for (const [key, , colour] of [...series].reverse()) {
    for (const run of runs(points, key)) {
      const path = run.map(point => `${x(point.at).toFixed(1)},${y(point[key]).toFixed(1)}`).join(" L");
      marks.push(
        svg("path", {class: `area ${colour}`, d: `M${x(run[0].at)},${bottom} L${path} V${bottom}`}),
        run.length > 1 ? svg("path", {class: `curve ${colour}`, d: `M${path}`})
          : svg("circle", {class: `curve ${colour}`, cx: x(run[0].at), cy: y(run[0][key]), r: 1}));
    }
  }
  const pointed = pointer === undefined ? undefined : points.find(point => x(point.at) >= pointer);
  if (pointed) marks.push(svg("line", {class: "cursor", x1: x(pointed.at), x2: x(pointed.at), y1: top, y2: bottom}));
  plot.replaceChildren(...marks,
    svg("text", {x: left, y: 120}, `${state.span / 60} min ago`),
    svg("text", {x: right, y: 120, "text-anchor": "end"}, pointed ? clock(pointed.at) : "now"));
  chart.figures.replaceChildren(...series.map(([key, label, colour]) => {
    const value = (pointed ?? points.findLast(point => point[key] !== null))?.[key] ?? null;
    return html("div", {}, html("b", {}, format(value)), html("span", {class: `key ${colour}`}, html("span", {}, label)));
  }));
}

function drawCharts() {
  const index = $("filter").selectedIndex - 1, since = state.samples.at(-1)?.at - state.span;
  const points = state.samples.filter(sample => sample.at >= since)
    .map(sample => ({at: sample.at, ...(index < 0 ? sample.all : sample.models[index])}));
  for (const chart of CHARTS) drawChart(chart, points);
}

function chooseSpan(span) {
  state.span = span;
  refill($("spans"), ...choices([[60, "1 min"], [300, "5 min"]], span, chooseSpan));
  drawCharts();
}

for (const chart of CHARTS) {
  const point = event => {
    chart.pointer = event.type === "pointerleave" ? undefined : event.clientX - chart.plot.getBoundingClientRect().left;
    drawCharts();
  };
  chart.plot = svg("svg", {role: "img", "aria-label": chart.title, onpointermove: point, onpointerleave: point});
  chart.figures = html("div", {class: "figures"});
  $("charts").append(html("section", {class: "card chart"}, html("h2", {}, chart.title), chart.figures, chart.plot));
}
$("filter").onchange = window.onresize = drawCharts;
chooseSpan(state.span);
