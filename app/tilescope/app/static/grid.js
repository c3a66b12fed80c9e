// A map of cells on a canvas. Besides values, shape, x, y, height and kinds, a block may have:
//   scale      {ramp, low, high, log, label, blank}: colours numbers; `blank` says what NaN or -inf means
//   labels     a whole number for each cell, written in it if there is room; labelName says what it is
//   unlabelled the label of cells that are to show none
//   cut        for each cell, the share of its width that is drawn as unused; cutName says what that means
//   bars       for each cell, whether a bar marks its left edge; barName says what that means
//   rowLines, columnLines   borders, in cells
//   marks      [row, column, rows, columns] of each selected rectangle, in cells
//   upward     whether the y axis counts from the bottom row, as in a bar chart
//   rowHeight  the tallest that a row is drawn
import { blankPen, isDark, number, outline, palette, ticks, tooltip, watch } from "./canvas.js";
import { make, renderers, swatch, whenChanged } from "./dom.js";

const RAMPS = {
  error: ["#fdf3dc", "#f9c58d", "#ee8469", "#c2437a", "#6f1f77"],
  darkError: ["#2b2140", "#6f2a7d", "#c2437a", "#f08d68", "#fdf0c8"],
  value: ["#00224e", "#434e6c", "#7d7c78", "#bcae6c", "#fee838"],
};
const SHADES = 64;

function shades(ramp) {
  const stops = RAMPS[ramp].map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  return Array.from({ length: SHADES }, (_, index) => {
    const place = (index / (SHADES - 1)) * (stops.length - 1);
    const first = Math.min(Math.floor(place), stops.length - 2);
    const mixed = stops[first].map((low, part) => Math.round(low + (stops[first + 1][part] - low) * (place - first)));
    return `#${mixed.map((part) => part.toString(16).padStart(2, "0")).join("")}`;
  });
}

// From a cell's value to its colour, or to nothing.
function colourer(block, colours, ramp) {
  if (block.kinds) {
    const byCode = Object.fromEntries(block.kinds.map(([code, , name]) => [code, colours[name]]));
    return (code) => byCode[code];
  }
  const { log } = block.scale;
  const table = shades(ramp);
  const [low, high] = [block.scale.low, block.scale.high].map((end) => (log ? Math.log(end) : end));
  return (value) => {
    if (Number.isNaN(value) || value === -Infinity) return colours.empty;
    const share = ((log ? Math.log(value) : value) - low) / (high - low || 1);
    return table[Math.round(Math.min(1, Math.max(0, share)) * (SHADES - 1))];
  };
}

function gridLegend(block, values, stops) {
  const item = (mark, text) => make("span", "", mark, text);
  const items = (block.kinds ?? []).map(([, text, name]) => item(swatch(name), text));
  if (block.scale) {
    const ramp = make("i", "ramp");
    ramp.style.background = `linear-gradient(90deg, ${RAMPS[stops]})`;
    items.push(make("span", "", `${block.scale.label}  ${number(block.scale.low)}`, ramp, number(block.scale.high)));
    if (values.some((value) => Number.isNaN(value) || value === -Infinity)) items.push(item(swatch("empty"), block.scale.blank));
  }
  if (block.cutName) items.push(item(make("i", "swatch hatched"), block.cutName));
  if (block.barName) items.push(item(make("i", "swatch upright"), block.barName));
  if (block.marks?.length) items.push(item(make("i", "swatch selected"), "selected"));
  return items;
}

// [position in cells, text] of the labels that fit an axis of this many pixels.
function axisLabels(axis, cells, pixels, spacing) {
  if (axis.names.length) {
    let last = -Infinity;
    return axis.names.filter(([at]) => (at - last) * (pixels / cells) >= spacing && ((last = at), true));
  }
  const end = axis.start + cells * axis.step;
  const centre = axis.step === 1 ? 0.5 : 0;
  return ticks(axis.start, end - centre, pixels / (spacing * 1.6), true).map((value) => [
    (value - axis.start) / axis.step + centre,
    number(value),
  ]);
}

function paintCells(pen, { x, y, width, height }, { shape: [rows, columns], kinds }, values, colourOf) {
  const [cellWidth, cellHeight] = [width / columns, height / rows];
  const [gapX, gapY] = [cellWidth, cellHeight].map((size) => (!kinds ? 0 : size >= 14 ? 2 : size >= 4 ? 1 : 0));
  if (gapX || gapY) {
    values.forEach((value, index) => {
      const colour = colourOf(value);
      if (!colour) return;
      const [row, column] = [Math.floor(index / columns), index % columns];
      const [left, top] = [Math.round(x + column * cellWidth), Math.round(y + row * cellHeight)];
      const [right, bottom] = [Math.round(x + (column + 1) * cellWidth), Math.round(y + (row + 1) * cellHeight)];
      pen.fillStyle = colour;
      pen.fillRect(left, top, Math.max(right - left - gapX, 1), Math.max(bottom - top - gapY, 1));
    });
    return;
  }
  const image = new ImageData(columns, rows);
  const pixels = new DataView(image.data.buffer);
  values.forEach((value, index) => {
    const colour = colourOf(value);
    if (colour) pixels.setUint32(4 * index, parseInt(colour.slice(1), 16) * 256 + 255);
  });
  const small = new OffscreenCanvas(columns, rows);
  small.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(small, x, y, width, height);
}

function hatch(pen, colours, x, y, width, height) {
  pen.save();
  pen.beginPath();
  pen.rect(x, y, width, height);
  pen.clip();
  pen.fillStyle = colours.card;
  pen.fill();
  pen.beginPath();
  for (let at = -height; at < width; at += 4) {
    pen.moveTo(x + at, y + height);
    pen.lineTo(x + at + height, y);
  }
  Object.assign(pen, { strokeStyle: colours.overhead, lineWidth: 1 });
  pen.stroke();
  pen.restore();
}

function paintDetails(pen, colours, area, block, data, colourOf) {
  const [rows, columns] = block.shape;
  const [cellWidth, cellHeight] = [area.width / columns, area.height / rows];
  const corner = (index) => [area.x + (index % columns) * cellWidth, area.y + Math.floor(index / columns) * cellHeight];
  data.cut?.forEach((share, index) => {
    const [x, y] = corner(index);
    if (share) hatch(pen, colours, x + (cellWidth - 2) * (1 - share), y, (cellWidth - 2) * share, cellHeight - 2);
  });
  pen.fillStyle = colours.ink;
  data.bars?.forEach((set, index) => set && pen.fillRect(corner(index)[0] - 2, corner(index)[1], cellWidth < 8 ? 1 : 2, cellHeight));
  const widest = data.labels ? pen.measureText(String(data.labels.reduce((a, b) => Math.max(a, b), 0))).width : Infinity;
  if (widest + 3 <= cellWidth && cellHeight >= 13) {
    pen.textAlign = "center";
    data.labels.forEach((label, index) => {
      const [[x, y], colour] = [corner(index), colourOf(data.values[index])];
      if (!colour || label === block.unlabelled) return;
      const dark = parseInt(colour.slice(3, 5), 16) < 140;
      pen.fillStyle = data.cut?.[index] > 0.4 ? colours.ink : dark ? "#fff" : COLOURS.ink[0];
      pen.fillText(label, x + cellWidth / 2 - 1, y + cellHeight / 2);
    });
  }
  Object.assign(pen, { fillStyle: colours.ink, globalAlpha: 0.55 });
  if (data.rowLines?.length < area.height / 5) {
    for (const at of data.rowLines) if (at) pen.fillRect(area.x, Math.round(area.y + at * cellHeight) - 1, area.width, 1);
  }
  if (data.columnLines?.length < area.width / 5) {
    for (const at of data.columnLines) if (at) pen.fillRect(Math.round(area.x + at * cellWidth) - 1, area.y, 1, area.height);
  }
  pen.globalAlpha = 1;
  for (const [row, column, high, wide] of block.marks ?? []) {
    outline(pen, colours, area.x + column * cellWidth - 1, area.y + row * cellHeight - 1, wide * cellWidth, high * cellHeight);
  }
}

renderers.grid = (context) => {
  const [canvas, legend] = [make("canvas"), make("div", "legend")];
  const el = make("div", "picture", canvas, legend);
  const showTip = tooltip(el);
  let block, data, area;

  const draw = () => {
    if (!el.clientWidth) return;
    const [rows, columns] = block.shape;
    const colours = palette(el);
    const height = Math.min(block.height - 38, rows * (block.rowHeight ?? 1000));
    const pen = blankPen(canvas, el.clientWidth, height + (block.x.label ? 38 : 8));
    const side = block.y.label ? axisLabels(block.y, rows, height, 14) : [];
    const x = Math.max(0, ...side.map(([, text]) => pen.measureText(text).width + 6)) + (side.length && !block.y.names.length ? 20 : 4);
    area = { x, y: 5, width: Math.min(el.clientWidth - x - 4, columns * (block.columnWidth ?? 1000)), height };
    const ramp = block.scale?.ramp === "error" && isDark(el) ? "darkError" : block.scale?.ramp;
    const colourOf = colourer(block, colours, ramp);
    legend.replaceChildren(...gridLegend(block, data.values, ramp));
    Object.assign(canvas, { role: "img", ariaLabel: `${block.key}: ${legend.textContent}` });
    paintCells(pen, area, block, data.values, colourOf);
    paintDetails(pen, colours, area, block, data, colourOf);

    Object.assign(pen, { fillStyle: colours.muted, textAlign: "right" });
    for (const [at, text] of side) pen.fillText(text, x - 6, Math.max(6, area.y + (block.upward ? 1 - at / rows : at / rows) * height));
    pen.textAlign = "center";
    if (block.x.label) {
      const spacing = pen.measureText(number(block.x.start + columns * block.x.step)).width + 4;
      for (const [at, text] of axisLabels(block.x, columns, area.width, spacing)) {
        const centre = x + (at / columns) * area.width;
        pen.fillText(text, Math.min(centre, el.clientWidth - pen.measureText(text).width / 2), height + 15);
      }
      pen.fillText(block.x.label, x + Math.max(area.width, pen.measureText(block.x.label).width) / 2, height + 30);
    }
    if (side.length && !block.y.names.length && pen.measureText(block.y.label).width < height + 30) {
      pen.rotate(-Math.PI / 2);
      pen.fillText(block.y.label, -Math.max(area.y + height / 2, pen.measureText(block.y.label).width / 2), 7);
    }
  };

  const cellAt = (event) => {
    const row = ((event.offsetY - area.y) / area.height) * block.shape[0];
    const column = ((event.offsetX - area.x) / area.width) * block.shape[1];
    return row >= 0 && column >= 0 && row < block.shape[0] && column < block.shape[1] ? [row, column] : null;
  };
  const describe = ([row, column]) => {
    const index = row * block.shape[1] + column;
    const value = data.values[index];
    const blank = Number.isNaN(value) || value === -Infinity;
    const what = block.kinds
      ? block.kinds.find(([code]) => code === value)?.[1]
      : blank ? block.scale.blank : `${block.scale.label} ${number(value, 4)}`;
    const where = [[block.y, block.upward ? block.shape[0] - 1 - row : row], [block.x, column]]
      .filter(([axis]) => axis.label)
      .map(([axis, at]) => `${axis.label} ${number(Math.floor(axis.start + at * axis.step))}`);
    return what && [what, where.join(", "), data.labels && data.labels[index] !== block.unlabelled && `${block.labelName} ${number(data.labels[index])}`];
  };
  canvas.addEventListener("pointermove", (event) => {
    const cell = area && cellAt(event);
    canvas.style.cursor = cell && block.live ? "pointer" : "";
    showTip(event, cell && describe(cell.map(Math.floor)));
  });
  canvas.addEventListener("click", (event) => block.live && cellAt(event) && context.send(block.key, cellAt(event)));

  const update = whenChanged((next) => {
    block = next;
    data = context.unpack(block);
    el.dataset.shape = block.shape;
    el.dataset.marks = JSON.stringify(block.marks ?? []);
    draw();
  });
  return { el, update, dispose: watch(el, draw) };
};
