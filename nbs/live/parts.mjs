// What the live figures are drawn with.

export const COLOURS = { ocar: "#0173b2", er: "#c27a00", grey: "#666666", purple: "#a8509a" };
const SVG_TAGS = new Set(["svg", "g", "path", "circle", "text", "rect"]);

export function element(tag, attributes = {}, ...children) {
  const made = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const rounded = (value, digits = 2) => String(Number(value.toPrecision(digits)));

/** A slider over `values`. Its `value` is the chosen one, and it calls `changed`. */
export function slider(name, values, start, changed) {
  const input = element("input", { type: "range", min: 0, max: values.length - 1, value: values.indexOf(start) });
  const shown = element("span", { class: "live-value", "aria-hidden": true });
  const control = { node: element("label", {}, name, shown, input) };
  const read = () => input.setAttribute("aria-valuetext", (shown.textContent = control.value = values[input.value]));
  // A touch moves the thumb at once, even if it turns out to scroll the page. So a touch counts
  // only once it moves sideways or ends, and is undone if the browser takes it for scrolling.
  let touch = null;
  const accept = () => ((touch = null), values[input.value] !== control.value && (read(), changed()));
  const undo = () => (input.value = values.indexOf(control.value));
  input.onpointerdown = (event) => (touch = event.pointerType === "touch" ? { x: event.clientX } : null);
  input.onpointermove = (event) => touch && Math.abs(event.clientX - touch.x) > 10 && accept();
  input.onpointerup = accept;
  input.onpointercancel = () => touch && undo();
  input.addEventListener("touchend", () => touch && (undo(), (touch = null)));
  input.oninput = () => touch || accept();
  read();
  return control;
}

export function button(name, pressed) {
  return Object.assign(element("button", { type: "button" }, name), { onclick: pressed });
}

export const legend = (...entries) =>
  element("p", { class: "live-legend" }, ...entries.map(([name, colour, style = "solid"]) =>
    element("span", {}, element("i", { style: `border-top: 3px ${style} ${colour}` }), name)));

/** Axes for `x` and `y`, each {name, from, to, ticks}. What `draw` is given replaces their contents. */
export class Plot {
  constructor(description, x, y, height = 240) {
    const [left, top, right, bottom] = [y.name ? 46 : 10, 8, 330, height - 38];
    this.place = ([a, b]) => [
      left + ((a - x.from) / (x.to - x.from)) * (right - left),
      bottom - ((b - y.from) / (y.to - y.from)) * (bottom - top),
    ];
    this.pointAt = (event) => {
      const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.node.getScreenCTM().inverse());
      return [x.from + ((at.x - left) / (right - left)) * (x.to - x.from), y.from + ((bottom - at.y) / (bottom - top)) * (y.to - y.from)];
    };
    const box = { x: left, y: top, width: right - left, height: bottom - top };
    const text = (words, attributes) => element("text", { "text-anchor": "middle", ...attributes }, words);
    this.contents = element("svg", { ...box, viewBox: Object.values(box).join(" ") }); // which clips
    this.node = element(
      "svg",
      { viewBox: `0 0 340 ${height}`, role: "img", "aria-label": description },
      this.contents,
      element("rect", { ...box, fill: "none", stroke: "#bbb" }),
      ...x.ticks.map((tick) => text(tick, { x: this.place([tick, 0])[0], y: bottom + 15 })),
      ...y.ticks.map((tick) => text(tick, { x: left - 4, y: this.place([0, tick])[1] + 4, "text-anchor": "end" })),
      text(x.name, { x: (left + right) / 2, y: height - 5 }),
      text(y.name, { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
    );
  }

  line(points, stroke, attributes = {}) {
    const d = points.map((point, i) => (i ? "L" : "M") + this.place(point).map((v) => v.toFixed(1))).join("");
    return element("path", { d, stroke, fill: "none", "stroke-width": 2, ...attributes });
  }

  loop(points, stroke, attributes) {
    return this.line([...points, points[0]], stroke, attributes);
  }

  dot(point, r, fill) {
    const [cx, cy] = this.place(point);
    return element("circle", { cx, cy, r, fill });
  }

  draw(...shapes) {
    this.contents.replaceChildren(...shapes);
  }
}

export const DASHED = { "stroke-dasharray": "6 4" };
export const THIN = { "stroke-width": 1, opacity: 0.6 };
export const row = (kind, ...children) => element("div", { class: `live-${kind}` }, ...children);
export const readout = () => element("p", { role: "status" });
