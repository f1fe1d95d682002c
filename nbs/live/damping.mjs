// Move the damping, and see the step turn from the natural gradient to the plain one.
import { NEW, OLD, dampedStep, ellipse, moved, newLoss, oldLoss, oldLossHalfway, road } from "./maths.mjs";
import { COLOURS, DASHED, Plot, THIN, legend, readout, rounded, row, slider } from "./parts.mjs";

const [START, NATURAL, PLAIN] = [[0, 0], 0, 1e9];
const DAMPINGS = [0.001, 0.01, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 1000];
const cost = (points) => points.map((point) => [newLoss(START) - newLoss(point), oldLoss(point)]);
const halfway = (damping) => rounded(oldLossHalfway(damping));

export default function figure() {
  const plane = new Plot(
    "The first step and the whole road, over the contours of the two losses",
    { name: "First weight", from: -0.4, to: 1.6, ticks: [0, 0.5, 1, 1.5] },
    { name: "Second weight", from: -1.3, to: 0.2, ticks: [-1, -0.5, 0] },
    259,
  );
  const costs = new Plot(
    "The old task's loss along the road",
    { name: "Fall in the new loss", from: 0, to: 1.1, ticks: [0, 0.5, 1] },
    { name: "Old loss", from: 0, to: 0.14, ticks: [0, 0.05, 0.1] },
    259,
  );
  const damping = slider("Damping τ", DAMPINGS, 5, draw);
  const [natural, plain, words] = [road(NATURAL), road(PLAIN), readout()];

  function arrow(tau, colour, attributes) {
    const step = dampedStep(START, tau);
    const [x, y] = step.map((value) => value / Math.hypot(...step));
    const tip = moved(START, [x, y], 0.5);
    const [one, other] = [1, -1].map((side) => moved(tip, [-2 * x - side * y, -2 * y + side * x], 0.035));
    return plane.line([START, tip, one, tip, other], colour, attributes);
  }

  function draw() {
    const ours = road(damping.value);
    plane.draw(
      ...[0.02, 0.1, 0.3, 0.7].map((level) => plane.loop(ellipse(OLD, START, level, 720), "#999", THIN)),
      ...[0.03, 0.2, 0.6, 1.05].map((level) => plane.loop(ellipse(NEW, [1, -1], level, 720), COLOURS.purple, { ...THIN, opacity: 0.4 })),
      plane.line(ours, COLOURS.ocar, { "stroke-dasharray": "2 3" }),
      arrow(PLAIN, COLOURS.er),
      arrow(NATURAL, "black"),
      arrow(damping.value, COLOURS.ocar, { "stroke-width": 3.5 }),
      plane.dot(START, 4, "black"),
      plane.dot(ours.at(-1), 4, COLOURS.ocar),
    );
    costs.draw(costs.line(cost(plain), COLOURS.er, DASHED), costs.line(cost(natural), "black", DASHED), costs.line(cost(ours), COLOURS.ocar, { "stroke-width": 3 }));
    words.textContent =
      `When half of the new loss is gone, the old loss has risen to ${halfway(damping.value)}. ` +
      `With the natural gradient that is ${halfway(NATURAL)}, and with the plain one ${halfway(PLAIN)}.`;
  }

  draw();
  return [
    legend(["Natural gradient", "black"], ["Your damping", COLOURS.ocar], ["Plain gradient", COLOURS.er]),
    row("panels", plane.node, costs.node),
    row("controls", damping.node),
    words,
  ];
}
