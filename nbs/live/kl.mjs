// Drag a Gaussian, and see the steps of equal KL beside the steps of equal length.
import { directions, ellipse, equalKl, gaussianFisher, gaussianKl, moved, range } from "./maths.mjs";
import { COLOURS, DASHED, Plot, THIN, legend, readout, rounded, row, slider } from "./parts.mjs";

const LENGTH = 0.25;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const within = (low, value, high) => Math.min(Math.max(value, low), high);
/** The heights are scaled so that a Gaussian of the width `unit` peaks at 1. */
const density = ([mu, sigma], unit) =>
  range(161).map((i) => i / 20 - 4).map((x) => [x, (Math.exp(-(((x - mu) / sigma) ** 2) / 2) * unit) / sigma]);

export default function figure() {
  let centre = [0, 1.2];
  const plane = new Plot(
    "The plane of Gaussians. Drag the dot, or move it with the arrow keys.",
    { name: "Mean μ", from: -1.7, to: 1.7, ticks: [-1, 0, 1] },
    { name: "Standard deviation σ", from: 0, to: 2.56, ticks: [0, 1, 2] },
    260,
  );
  const [byLength, byKl] = ["Eight steps of equal length", "Eight steps of equal KL"].map(
    (name) => new Plot(`The densities after ${name.toLowerCase()}`, { name, from: -4, to: 4, ticks: [] }, { name: "", from: 0, to: 1.8, ticks: [] }, 128),
  );
  const level = slider("KL of a step", [0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15], 0.1, draw);
  const words = readout();

  function draw() {
    const circle = (count) => directions(count).map((d) => moved(centre, d, LENGTH));
    plane.draw(
      plane.loop(circle(96), COLOURS.grey),
      plane.loop(equalKl(centre, level.value), COLOURS.ocar),
      plane.loop(ellipse(gaussianFisher(centre), centre, level.value), COLOURS.er, DASHED),
      plane.dot(centre, 5, "black"),
    );
    const unit = Math.min(centre[1], 1.75 * (centre[1] - LENGTH)); // so that the narrowest fits
    for (const [plot, steps, colour] of [[byLength, circle(8), COLOURS.grey], [byKl, equalKl(centre, level.value, 8), COLOURS.ocar]]) {
      plot.draw(...steps.map((step) => plot.line(density(step, unit), colour, THIN)), plot.line(density(centre, unit), "black"));
    }
    const changes = circle(96).map((step) => gaussianKl(centre, step));
    words.textContent =
      `At μ = ${centre[0].toFixed(2)} and σ = ${centre[1].toFixed(2)}, a step of length ${LENGTH} has a KL ` +
      `between ${rounded(Math.min(...changes))} and ${rounded(Math.max(...changes))}.`;
  }

  function moveTo([mu, sigma]) {
    centre = [within(-0.8, mu, 0.8), within(0.35, sigma, 1.4)];
    draw();
  }

  plane.node.classList.add("live-draggable");
  plane.node.setAttribute("role", "application");
  plane.node.tabIndex = 0;
  plane.node.onpointerdown = (event) => {
    plane.node.setPointerCapture(event.pointerId);
    moveTo(plane.pointAt(event));
  };
  plane.node.onpointermove = (event) => plane.node.hasPointerCapture(event.pointerId) && moveTo(plane.pointAt(event));
  plane.node.onkeydown = (event) => {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    moveTo(moved(centre, ARROWS[event.key], 0.05));
  };
  draw();
  return [
    legend(["Equal length", COLOURS.grey], ["Equal KL", COLOURS.ocar], ["The Fisher's ellipse", COLOURS.er, "dashed"]),
    row("panels", plane.node, row("stack", byLength.node, byKl.node)),
    row("controls", level.node),
    words,
  ];
}
