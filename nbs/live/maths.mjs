// The arithmetic of the live figures. A matrix is an array of rows.

export const range = (n) => Array.from({ length: n }, (_, i) => i);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const dot = (a, b) => a.reduce((total, value, i) => total + value * b[i], 0);
export const zeros = (rows, columns) => range(rows).map(() => Array(columns).fill(0));
export const transpose = (m) => m[0].map((_, j) => m.map((row) => row[j]));
export const apply = (m, v) => m.map((row) => dot(row, v));
/** The matrix s·a + t·b. */
export const mix = (s, a, t, b) => a.map((row, i) => row.map((value, j) => s * value + t * b[i][j]));

/** Solve (m + shift·I) x = b for the matrix x. Since m is a covariance, no pivoting is needed. */
export function solveShifted(m, shift, b) {
  const rows = m.map((row, i) => [...row.map((value, j) => value + (i === j ? shift : 0)), ...b[i]]);
  for (const i of range(m.length)) {
    const pivot = (rows[i] = rows[i].map((value) => value / rows[i][i]));
    for (const k of range(m.length)) {
      if (k !== i) rows[k] = rows[k].map((value, j) => value - rows[k][i] * pivot[j]);
    }
  }
  return rows.map((row) => row.slice(m.length));
}

/** Uniform numbers in (0, 1) that depend on `seed` alone (Park and Miller's generator). */
export function generator(seed) {
  let state = (seed * 7919 + 104729) % 2147483647;
  return () => (state = (state * 48271) % 2147483647) / 2147483647;
}

export const normal = (random) => Math.sqrt(-2 * Math.log(random())) * Math.cos(2 * Math.PI * random());

/** `count` unit vectors, evenly around the circle. */
export const directions = (count) =>
  range(count).map((i) => [Math.cos, Math.sin].map((f) => f((2 * Math.PI * i) / count)));

export const moved = (point, direction, length) => point.map((x, i) => x + length * direction[i]);
export const quadratic = (m, v) => dot(v, apply(m, v)) / 2;

/** The points around `centre` at which ½ δᵀmδ equals `level`. */
export const ellipse = (m, centre, level, count = 96) =>
  directions(count).map((d) => moved(centre, d, Math.sqrt(level / quadratic(m, d))));

// A Gaussian is [μ, σ].
export const gaussianKl = ([m, s], [n, t]) => Math.log(t / s) + (s * s + (m - n) ** 2) / (2 * t * t) - 0.5;
export const gaussianFisher = ([, s]) => [[1 / s ** 2, 0], [0, 2 / s ** 2]];

/** The Gaussians whose KL from `centre` is `level`, by bisection along each direction. */
export function equalKl(centre, level, count = 96) {
  return directions(count).map((direction) => {
    let [near, far] = [0, 3 * centre[1]];
    for (let round = 0; round < 40; round++) {
      const middle = (near + far) / 2;
      const point = moved(centre, direction, middle);
      if (point[1] > 0 && gaussianKl(centre, point) < level) near = middle;
      else far = middle;
    }
    return moved(centre, direction, near);
  });
}

// The two tasks of chapter 4, at λ = 4.
export const OLD = [[2, 1.4], [1.4, 1.05]];
export const NEW = [[2, 0], [0, 0.1]];
const fromGoal = ([a, b]) => [a - 1, b + 1];
export const oldLoss = (theta) => quadratic(OLD, theta);
export const newLoss = (theta) => quadratic(NEW, fromGoal(theta));

/** OCAR's step at `theta`, for α = 1. */
export function dampedStep(theta, damping) {
  const downhill = mix(-0.5, [apply(NEW, fromGoal(theta))], -0.5, [apply(OLD, theta)]);
  return solveShifted(mix(0.5, NEW, 2.5, OLD), damping, transpose(downhill)).flat();
}

/** Small steps from the task switch, until they settle. */
export function road(damping) {
  const points = [[0, 0]];
  while (points.length < 800) {
    points.push(moved(points.at(-1), dampedStep(points.at(-1), damping), 0.04 * (damping + 0.6)));
  }
  return points;
}

/** The old loss once half of the new one is gone, by steps far smaller than those that are drawn. */
export function oldLossHalfway(damping) {
  let theta = [0, 0];
  while (newLoss(theta) > newLoss([0, 0]) / 2) theta = moved(theta, dampedStep(theta, damping), 0.0005 * (damping + 0.6));
  return oldLoss(theta);
}
