// ER and OCAR race on a small stream, trained here.
import { BATCHES_PER_TASK, Race, TASKS, accuracy } from "./learner.mjs";
import { range } from "./maths.mjs";
import { COLOURS, Plot, THIN, button, element, legend, readout, row, slider } from "./parts.mjs";

const NAMES = ["ER", "OCAR"];
// Only the first task's classes have colours, since it is their fate that we follow.
const REGIONS = ["#9bdcc6", "#f0b9e4", "#e9e9e9", "#d4d4d4", "#fafafa", "#bfbfbf"];
const POINTS = ["#00694b", "#92207c", "#555", "#555", "#555", "#555"];
const [SIDE, CELL, REACH, BATCHES_A_SECOND] = [360, 6, 2.5, 30];

function drawBoundaries(canvas, learner, race) {
  const pen = canvas.getContext("2d");
  for (let across = 0; across < SIDE; across += CELL) {
    for (let down = 0; down < SIDE; down += CELL) {
      pen.fillStyle = REGIONS[learner.predict([across, down].map((v) => REACH * ((2 * v + CELL) / SIDE - 1)))];
      pen.fillRect(across, down, CELL, CELL);
    }
  }
  for (const { x, y } of race.tests.filter(({ y }) => y < learner.classes)) {
    pen.fillStyle = POINTS[y];
    pen.fillRect(...x.map((v) => (SIDE / 2) * (1 + v / REACH) - 2), 4, 4);
  }
}

export default function figure() {
  let race, timer;
  let seed = 0;
  const canvases = NAMES.map((name) => element("canvas", { width: SIDE, height: SIDE, role: "img", "aria-label": `The classes that ${name} predicts` }));
  const switches = range(TASKS + 1).map((task) => task * BATCHES_PER_TASK);
  const curves = new Plot(
    "The accuracy of ER and of OCAR on the first task",
    { name: "Batch (grey lines: a new task starts)", from: 0, to: switches.at(-1), ticks: switches.slice(0, -1) },
    { name: "Accuracy on task 1 (%)", from: 0, to: 103, ticks: [0, 50, 100] },
    200,
  );
  const rate = slider("Rate α", [0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5], 0.1, restart);
  const damping = slider("OCAR's damping τ", [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3], 0.1, restart);
  const lambda = slider("OCAR's λ for each old task", [0, 0.3, 1, 3, 10, 30], 1, restart);
  const memory = slider("Buffer size", [0, 6, 12, 30, 60, 120, 300], 30, restart);
  const play = button("", () => (race.isOver ? restart() : setRunning(!timer)));
  const words = readout();

  function draw() {
    race.learners.forEach((learner, i) => drawBoundaries(canvases[i], learner, race));
    curves.draw(
      ...switches.map((batch) => curves.line([[batch, 0], [batch, 103]], "#999", THIN)),
      ...race.curves.map((curve, i) => curves.line(curve.map((value, batch) => [batch + 1, value]), [COLOURS.er, COLOURS.ocar][i])),
    );
  }

  function verdict() {
    const [er, ocar] = race.curves.map((curve) => Math.min(...curve.slice(BATCHES_PER_TASK)).toFixed(0));
    const [erEnd, ocarEnd] = race.learners.map((learner) => accuracy(learner, race.tests).toFixed(0));
    return `Task 1 fell to ${er}% under ER, and to ${ocar}% under OCAR. On all six classes they end at ${erEnd}% and ${ocarEnd}%.`;
  }

  function setRunning(isRunning) {
    clearInterval(timer);
    timer = isRunning && setInterval(tick, 2000 / BATCHES_A_SECOND);
    play.textContent = race.isOver ? "Again" : isRunning ? "Pause" : "Play";
    words.textContent = race.isOver ? verdict() : "Three tasks of two classes arrive in turn. The first task's classes are in colour.";
  }

  function tick() {
    for (let batch = 0; batch < 2 && !race.isOver; batch++) race.advance();
    draw();
    if (race.isOver) setRunning(false);
  }

  function restart(isRunning = true) {
    race = new Race({ rate: rate.value, damping: damping.value, lambda: lambda.value, memorySize: memory.value, seed });
    while (!isRunning && !race.isOver) race.advance(); // at rest, it shows how the race ends
    tick();
    setRunning(isRunning && !race.isOver);
  }

  restart(false);
  if (!matchMedia("(prefers-reduced-motion: reduce)").matches) {
    const watcher = new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && (watcher.disconnect(), restart()), { threshold: 0.9 });
    watcher.observe(canvases[0]);
  }
  const pair = canvases.map((canvas, i) => row("stack", legend([NAMES[i], [COLOURS.er, COLOURS.ocar][i]]), canvas));
  return [
    row("panels", row("pair", ...pair), curves.node),
    row("controls", rate.node, damping.node, lambda.node, memory.node),
    row("buttons", play, button("Another stream", () => (seed++, restart()))),
    words,
  ];
}
