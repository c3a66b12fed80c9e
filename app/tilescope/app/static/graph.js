// Operations and what flows between them. The first stage fills one band; the others follow in a second.
import { renderers, whenChanged } from "./dom.js";

const [WIDTH, NODE_HEIGHT, GAP_X, GAP_Y, BAND_GAP, FEWEST_COLUMNS] = [1066, 52, 14, 7, 34, 6];

function shape(tag, attributes, ...children) {
  const el = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) el.setAttribute(name, value);
  el.append(...children);
  return el;
}

// A node goes one column after its last parent in the band, in the first free row from that parent's on.
function layOut({ nodes, edges }) {
  const placed = new Map();
  for (const node of nodes) {
    const band = Number(node.stage !== nodes[0].stage);
    const others = [...placed.values()].filter((other) => other.band === band);
    const parents = others.filter((other) => edges.some(([from, to]) => from === other.name && to === node.name));
    const column = Math.max(-1, ...parents.map((parent) => parent.column)) + 1;
    let row = parents[0]?.row ?? 0;
    while (others.some((other) => other.row === row && other.column === column)) row++;
    placed.set(node.name, { ...node, band, column, row });
  }
  const all = [...placed.values()];
  const pitch = WIDTH / Math.max(FEWEST_COLUMNS, ...all.map((node) => node.column + 1));
  const firstRows = Math.max(...all.map((node) => (node.band ? 0 : node.row + 1)));
  for (const node of all) {
    node.x = 1 + node.column * pitch;
    node.y = 16 + (node.band * firstRows + node.row) * (NODE_HEIGHT + GAP_Y) + node.band * BAND_GAP;
  }
  return { placed, width: pitch - GAP_X, height: Math.max(...all.map((node) => node.y)) + NODE_HEIGHT + 2 };
}

function edgePath(from, to, width, crossing, nodes) {
  const [x, y] = [from.x + width, from.y + NODE_HEIGHT / 2];
  if (from.band === to.band) return `M${x} ${y} H${to.x - GAP_X + 4} V${to.y + NODE_HEIGHT / 2} H${to.x}`;
  // To the next band: straight down if nothing is in the way, then along the gap between bands.
  const blocked = nodes.some((node) => node.band === from.band && node.column === from.column && node.row > from.row);
  const start = blocked ? `M${x} ${y} h7` : `M${from.x + width / 2} ${from.y + NODE_HEIGHT}`;
  const lane = to.y - BAND_GAP + 5 * (crossing % 4);
  return `${start} V${lane} H${to.x + width - 10 - 8 * (crossing % 2)} V${to.y}`;
}

function nodeShape(node, width, block, choose) {
  const words = (className, x, y, text, anchor = "start") => shape("text", { class: className, x, y, "text-anchor": anchor }, text);
  const el = shape(
    "g",
    { class: `node ${node.name === block.chosen ? "chosen" : ""}`, transform: `translate(${node.x} ${node.y})`, tabindex: 0, role: "button", "data-node": node.name },
    shape("title", {}, node.hint),
    shape("rect", { class: "frame", width, height: NODE_HEIGHT, rx: 6 }),
    shape("rect", { x: 4, y: 19, width: Math.max((width - 8) * node.share, 0), height: 15, rx: 3, fill: `var(--ts-${block.colour})`, opacity: 0.28 }),
    words("name", 6, 15, node.name),
    words(node.tone, width - 5, 15, node.sign, "end"),
    words("time", 6, 31, node.time),
    words("", 6, 46, node.bytes),
    words("", width - 5, 46, node.error, "end"),
  );
  el.onclick = choose;
  el.onkeydown = (event) => event.key === "Enter" && choose();
  return el;
}

renderers.graph = (context) => {
  const el = shape("svg", { class: "graph" });
  const update = whenChanged((block) => {
    const { placed, width, height } = layOut(block);
    const nodes = [...placed.values()];
    const arrow = shape("marker", { id: "arrow", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 5, markerHeight: 5, orient: "auto" },
      shape("path", { d: "M0 0 L6 3 L0 6 z" }));
    let crossings = 0;
    const edges = block.edges.map((names) => {
      const [from, to] = names.map((name) => placed.get(name));
      const d = edgePath(from, to, width, from.band === to.band ? 0 : crossings++, nodes);
      return shape("path", { class: "edge", d, "marker-end": "url(#arrow)" });
    });
    const stages = nodes
      .filter((node, place) => node.stage !== nodes[place - 1]?.stage)
      .map((node) => shape("text", { class: "stage", x: node.x + 1, y: node.y - 5 }, node.stage.toUpperCase()));
    el.setAttribute("viewBox", `0 0 ${WIDTH} ${height}`);
    el.replaceChildren(arrow, ...edges, ...stages, ...nodes.map((node, place) => nodeShape(node, width, block, () => context.send(block.key, place))));
  });
  return { el, update };
};
