// Hides the runs that are unticked, and shows the values under the pointer. The page is complete without it.
"use strict";
const runs = [...document.querySelectorAll(".legend label")];
const tooltip = document.querySelector("#tooltip");
const cursor = document.createElementNS(document.querySelector("svg").namespaceURI, "path");
cursor.classList.add("cursor");

const count = (value) => Math.round(value).toLocaleString("en");
const number = (value) => (value === null ? "not finite" : Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? count(value) : String(value));

function addEntry(label, value, detail) {
  const [entry, bold, small] = ["div", "b", "small"].map((tag) => document.createElement(tag));
  bold.textContent = value;
  small.textContent = detail;
  entry.append(label, " ", bold, small);
  tooltip.append(entry);
}

function describeLines(chart, x) {
  const nearest = [...chart.querySelectorAll("[data-points]:not(.off)")].map((line) => {
    const points = (line.parsed ??= JSON.parse(line.dataset.points));
    const distances = points.x.map((own) => Math.abs(own - x));
    const distance = Math.min(...distances);
    return { run: runs[line.dataset.runs], points, distance, i: distances.indexOf(distance) };
  });
  const closest = Math.min(...nearest.map((line) => line.distance));
  for (const { run, points, distance, i } of nearest) {
    if (distance > closest + 20) continue;
    const step = points.step[i];
    const first = points.first?.[i] ?? step;
    const details = [first < step ? `steps ${count(first)} to ${count(step)}` : `step ${count(step)}`];
    const phase = JSON.parse(run.dataset.phases).find(([, start, end]) => start < step && step <= end);
    if (phase) details.push(`phase ${phase[0]}`);
    if (points.low?.[i] < points.high?.[i]) details.push(`from ${number(points.low[i])} to ${number(points.high[i])}`);
    addEntry(run.querySelector(".run").cloneNode(true), number(points.mean[i]), details.join(", "));
    if (distance === closest) x = points.x[i];
  }
  return x;
}

function describeCell(chart, across, down) {
  const cells = (chart.parsed ??= JSON.parse(chart.dataset.cells));
  const index = (fraction, size) => Math.max(0, Math.min(size - 1, Math.floor(fraction * size)));
  const between = ([low, high], fraction) => low + fraction * (high - low);
  const row = index(down, cells.rows.length);
  const level = atob(cells.levels).charCodeAt(row * cells.columns + index(across, cells.columns));
  if (level > cells.top + 1) return;
  const fraction = level / cells.top;
  const value = cells.log ? Math.exp(between(cells.range.map(Math.log), fraction)) : between(cells.range, fraction);
  const text = level > cells.top ? "not finite" : `about ${number(Number(value.toPrecision(3)))}`;
  addEntry(cells.rows[row], text, `near ${cells.unit} ${count(between(cells.x, across))}`);
}

function describe(event) {
  tooltip.replaceChildren();
  cursor.remove();
  if (event.target.matches?.(".area")) {
    const chart = event.target.ownerSVGElement;
    const area = event.target.getBBox();
    const screen = event.target.getBoundingClientRect();
    const across = (event.clientX - screen.left) / screen.width;
    if (chart.dataset.cells) {
      describeCell(chart, across, (event.clientY - screen.top) / screen.height);
    } else {
      cursor.setAttribute("d", `M${describeLines(chart, area.x + across * area.width)},${area.y}v${area.height}`);
      chart.append(cursor);
    }
  }
  tooltip.hidden = !tooltip.hasChildNodes();
  const beside = (position, size, limit) => (position + size + 30 < limit ? position + 14 : Math.max(0, position - size - 14));
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

for (const type of ["pointermove", "pointerdown", "scroll"]) document.addEventListener(type, describe);
document.addEventListener("change", () => {
  for (const element of document.querySelectorAll("[data-runs]")) {
    const shown = element.dataset.runs.split(" ").some((index) => runs[index].querySelector("input").checked);
    element.classList.toggle("off", !shown);
  }
});
