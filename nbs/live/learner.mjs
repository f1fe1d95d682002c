// ER and OCAR on a network with one hidden layer, and the stream on which they race.
import { apply, dot, generator, mix, normal, range, solveShifted, sum, transpose, zeros } from "./maths.mjs";

export const [TASKS, CLASSES_PER_TASK, BATCHES_PER_TASK, BATCH] = [3, 2, 80, 10];
const [HIDDEN, EMA] = [16, 0.1385];

function addOuter(matrix, weight, a, b) {
  for (let i = 0; i < a.length; i++) for (let j = 0; j < b.length; j++) matrix[i][j] += weight * a[i] * b[j];
}

export class Learner {
  /** Each of the two `layers` has its bias as the last column. Without a `damping` this is ER.
   * Each earlier task adds `lambda` to the weight of a replayed sample, and the paper has 1. */
  constructor(layers, rate, damping, lambda = 1) {
    Object.assign(this, { layers: structuredClone(layers), rate, damping, lambda, factors: [], classes: 0 });
  }

  forward(x) {
    const hidden = apply(this.layers[0], [...x, 1]).map(Math.tanh);
    return { hidden, logits: apply(this.layers[1].slice(0, this.classes), [...hidden, 1]) };
  }

  predict(x) {
    const { logits } = this.forward(x);
    return logits.indexOf(Math.max(...logits));
  }

  /** For each layer, the gradient D of the mean loss, and the exact Fisher's factors G and A. */
  measure(incoming, replayed) {
    const samples = [...incoming, ...replayed];
    const sums = [this.layers[0], this.layers[1].slice(0, this.classes)].map((layer) => {
      const [rows, columns] = [layer.length, layer[0].length];
      return { D: zeros(rows, columns), G: zeros(rows, rows), A: zeros(columns, columns) };
    });
    const outgoing = transpose(this.layers[1].slice(0, this.classes));
    samples.forEach(({ x, y }, row) => {
      const { hidden, logits } = this.forward(x);
      const odds = logits.map((z) => Math.exp(z - Math.max(...logits)));
      const p = odds.map((value) => value / sum(odds));
      const weight = row < incoming.length ? 1 : 1 + this.lambda * Math.max(0, this.classes / CLASSES_PER_TASK - 1);
      const inputs = [[...x, 1], [...hidden, 1]];
      const errors = p.map((_, label) => {
        const atHead = p.map((chance, c) => chance - (c === label));
        return [hidden.map((h, unit) => (1 - h * h) * dot(outgoing[unit], atHead)), atHead];
      });
      sums.forEach(({ D, G, A }, layer) => {
        addOuter(D, 1 / samples.length, errors[y][layer], inputs[layer]);
        addOuter(A, 1 / samples.length, inputs[layer], inputs[layer]);
        errors.forEach((error, c) => addOuter(G, (weight * p[c]) / samples.length, error[layer], error[layer]));
      });
    });
    return sums;
  }

  precondition({ D, ...latest }, layer) {
    const old = this.factors[layer] ?? latest;
    const averaged = (name) =>
      old[name].length === latest[name].length ? mix(1 - EMA, old[name], EMA, latest[name]) : latest[name];
    const { G, A } = (this.factors[layer] = { G: averaged("G"), A: averaged("A") });
    const [g, a] = [G, A].map((factor) => sum(factor.map((row, i) => row[i])) / factor.length);
    const [root, pi] = [Math.sqrt(this.damping), g > 0 ? Math.sqrt(a / g) : 1];
    return transpose(solveShifted(A, root * pi, transpose(solveShifted(G, root / pi, D))));
  }

  step(incoming, replayed) {
    this.classes = Math.max(this.classes, ...incoming.map(({ y }) => y + 1));
    this.measure(incoming, replayed).forEach((sums, layer) => {
      const direction = this.damping ? this.precondition(sums, layer) : sums.D;
      const weights = this.layers[layer];
      weights.splice(0, direction.length, ...mix(-this.rate, direction, 1, weights));
    });
  }
}

/** Each class keeps its samples with the highest random keys, as in the package's replay buffer. */
export function withBatch(memory, batch, size, random) {
  const all = [...memory, ...batch.map((sample) => ({ ...sample, key: random() }))];
  const classes = 1 + Math.max(...all.map(({ y }) => y));
  all.sort((a, b) => b.key - a.key);
  const room = (c) => Math.floor(size / classes) + (c < size % classes);
  return range(classes).flatMap((c) => all.filter(({ y }) => y === c).slice(0, room(c)));
}

/** The two learners start alike, and meet the same batches and the same replayed samples. */
export class Race {
  constructor({ rate, damping, lambda, memorySize, seed }) {
    const random = (this.random = generator(seed));
    const layer = (rows, columns, scale) => zeros(rows, columns).map((row) => row.map(() => scale * normal(random)));
    const layers = [layer(HIDDEN, 3, 0.7), layer(TASKS * CLASSES_PER_TASK, HIDDEN + 1, 0.1)];
    this.learners = [new Learner(layers, rate), new Learner(layers, rate, damping, lambda)];
    this.tests = range(60 * TASKS * CLASSES_PER_TASK).map((i) => this.sample(Math.floor(i / 60)));
    Object.assign(this, { memorySize, memory: [], batches: 0, curves: [[], []] });
  }

  /** The classes lie on a ring, and each new one comes between two old ones. */
  sample(y) {
    const angle = (Math.PI / 3) * [0, 3, 1, 4, 2, 5][y];
    return { x: [Math.cos(angle), Math.sin(angle)].map((v) => 1.5 * v + 0.3 * normal(this.random)), y };
  }

  get isOver() {
    return this.batches === TASKS * BATCHES_PER_TASK;
  }

  /** One batch. `curves` follow the accuracy on the first task. */
  advance() {
    const first = CLASSES_PER_TASK * Math.floor(this.batches++ / BATCHES_PER_TASK);
    const batch = range(BATCH).map((i) => this.sample(first + (i % CLASSES_PER_TASK)));
    const shuffled = this.memory.map((sample) => [this.random(), sample]).sort(([a], [b]) => a - b);
    const replayed = shuffled.slice(0, BATCH).map(([, sample]) => sample);
    const firstTask = this.tests.filter(({ y }) => y < CLASSES_PER_TASK);
    this.learners.forEach((learner, i) => {
      learner.step(batch, replayed);
      this.curves[i].push(accuracy(learner, firstTask));
    });
    this.memory = withBatch(this.memory, batch, this.memorySize, this.random);
  }
}

export const accuracy = (learner, samples) =>
  (100 * samples.filter(({ x, y }) => learner.predict(x) === y).length) / samples.length;
