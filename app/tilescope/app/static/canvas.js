// What the grid and the timeline share: a sharp canvas that follows its size and theme, ticks, a tooltip.
import { make } from "./dom.js";

export const FONT = '11px system-ui, -apple-system, "Segoe UI", "Liberation Sans", sans-serif';

export function isDark(el) {
  const [red] = getComputedStyle(el).color.match(/[\d.]+/g) ?? [0];
  return red > 128; // light text
}

export function palette(el) {
  const side = Number(isDark(el));
  return Object.fromEntries(Object.entries(COLOURS).map(([name, pair]) => [name, pair[side]]));
}

// Calls `redraw` when the element's width or the page's theme changes. Returns what stops that.
export function watch(el, redraw) {
  let width = null;
  const sizes = new ResizeObserver(() => {
    if (width !== el.clientWidth) requestAnimationFrame(redraw);
    width = el.clientWidth;
  });
  const classes = new MutationObserver(redraw);
  const scheme = matchMedia("(prefers-color-scheme: dark)");
  sizes.observe(el);
  classes.observe(document.body, { attributeFilter: ["class", "style"] }); // marimo's, and Jupyter's
  scheme.addEventListener("change", redraw);
  return () => {
    sizes.disconnect();
    classes.disconnect();
    scheme.removeEventListener("change", redraw);
  };
}

export function blankPen(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  const pixels = [Math.round(width * ratio), Math.round(height * ratio)];
  if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.setTransform(ratio, 0, 0, ratio, 0, 0);
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, { font: FONT, textBaseline: "middle", textAlign: "left", globalAlpha: 1 });
  return pen;
}

// Round values in [low, high], about `count` of them: powers of two apart if `binary`.
export function ticks(low, high, count, binary = false) {
  const rough = (high - low) / Math.max(count, 1);
  if (!(rough > 0)) return [];
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = binary
    ? 2 ** Math.max(0, Math.ceil(Math.log2(rough)))
    : decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough * 0.999);
  const values = [];
  for (let index = Math.ceil(low / step); index * step <= high; index++) values.push(index * step);
  return values;
}

export function number(value, digits = 3) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(1).replace(".0e", "e");
  return value.toLocaleString("en", Number.isInteger(value) ? {} : { maximumSignificantDigits: digits });
}

// The mark of the selected tile: the same in every view.
export function outline(pen, colours, x, y, width, height) {
  const [w, h] = [Math.max(width, 5), Math.max(height, 5)];
  for (const [colour, line] of [[colours.card, 4], [colours.ink, 2]]) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: line });
    pen.strokeRect(x + (width - w) / 2, y + (height - h) / 2, w, h);
  }
}

export function tooltip(host) {
  const el = make("div", "tooltip");
  el.hidden = true;
  host.append(el);
  host.addEventListener("pointerleave", () => (el.hidden = true));
  return (event, lines) => {
    el.hidden = !lines;
    if (!lines) return;
    el.replaceChildren(...lines.filter(Boolean).map((line, place) => make(place ? "div" : "b", "", line)));
    const box = host.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    el.style.left = `${Math.max(0, x + el.offsetWidth + 16 > box.width ? x - el.offsetWidth - 12 : x + 14)}px`;
    el.style.top = `${event.clientY + el.offsetHeight + 24 > innerHeight ? y - el.offsetHeight - 10 : y + 16}px`;
  };
}
