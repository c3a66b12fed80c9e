// Slices on lanes. They arrive sorted by lane and start, so a frame or a hover searches only what is in view.
import { blankPen, number, outline, palette, ticks, tooltip, watch } from "./canvas.js";
import { make, renderers, setText, swatch, whenChanged } from "./dom.js";

const AXIS = 22; // pixels
const CLICK_SLACK = 3;

function timeText(us, span = us, digits = 3) {
  const [scale, unit] = span >= 1e6 ? [1e6, "s"] : span >= 1e3 ? [1e3, "ms"] : span >= 1 || !span ? [1, "µs"] : [1e-3, "ns"];
  return `${number(us / scale, digits)} ${unit}`;
}

// The first slice of a lane that ends after `time`.
function firstAfter({ start, duration, laneStarts }, lane, time) {
  let [low, high] = [laneStarts[lane], laneStarts[lane + 1]];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (start[middle] + duration[middle] > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

renderers.timeline = (context) => {
  const [canvas, extent, legend] = [make("canvas"), make("div"), make("div", "legend")];
  const scroller = make("div", "scroller", extent);
  const zoomButton = (label, title, onclick) => Object.assign(make("button", "button", label), { title, onclick });
  const more = make("span", "muted");
  const detail = zoomButton("First steps", "Zoom to the part in which the pipes are drawn", () => show(0, (1.1 * block.detail) / block.span));
  const zoomTools = make("span", "zoom",
    more,
    detail,
    zoomButton("−", "Zoom out", () => zoom(2, 0.5)),
    zoomButton("+", "Zoom in. Or hold Ctrl and scroll; drag to pan", () => zoom(0.5, 0.5)),
    zoomButton("Fit", "Show all of it", () => show(0, 1)),
  );
  const el = make("div", "picture timeline", scroller, make("div", "footer", legend, zoomTools));
  extent.append(canvas);
  const showTip = tooltip(el);
  let block, data, gutter = 0, width = 0, laneHeight = 0, frame = 0, drag = null;
  let view = [0, 1]; // shares of the whole span

  const timeAt = (x) => (view[0] + ((x - gutter) / width) * (view[1] - view[0])) * block.span;
  const redraw = () => (frame ||= requestAnimationFrame(draw));
  const show = (from, size) => {
    size = Math.min(1, Math.max(size, 1e-9));
    from = Math.min(Math.max(from, 0), 1 - size);
    view = [from, from + size];
    redraw();
  };
  const zoom = (factor, anchor) => {
    const size = view[1] - view[0];
    show(view[0] + size * anchor * (1 - factor), size * factor);
  };

  function paintLane(pen, colours, lane, top) {
    const { start, duration, kind, critical, task, step } = data;
    const [from, to] = [timeAt(gutter), timeAt(gutter + width)];
    const scale = width / (to - from);
    const height = laneHeight - (laneHeight > 8 ? 3 : laneHeight > 2 ? 1 : 0);
    const marks = [];
    let painted = -1, underlined = -1;
    for (let at = firstAfter(data, lane, from); at < data.laneStarts[lane + 1] && start[at] < to; at++) {
      const left = gutter + Math.max((start[at] - from) * scale, 0);
      const size = gutter + Math.min((start[at] + duration[at] - from) * scale, width) - left;
      const mine = block.mark && task[at] === block.mark.task && (data.operation?.[at] ?? 0) === block.mark.operation;
      if (mine && (step[at] === block.mark.step || block.kinds[kind[at]][1] === "task")) {
        const near = marks.at(-1);
        if (near && left < near[0] + near[2] + 10) near[2] = left + size - near[0] + 2;
        else marks.push([left - 2, top - 1, size + 4, height + 2]);
      }
      if (left + size > painted) { // of many slices within one pixel, only the first is drawn
        const [words, role] = block.kinds[kind[at]];
        pen.globalAlpha = block.onlyCritical && !critical[at] ? 0.18 : 1;
        pen.fillStyle = colours[role];
        pen.fillRect(left, top, Math.max(size - (size > 3 ? 0.7 : 0), 0.6), height);
        painted = left + Math.max(size, 0.6);
        const label = role === "task" && task[at] >= 0 ? `task ${task[at]}` : words;
        if (height >= 12 && size > label.length * 5.6 + 8) {
          pen.fillStyle = parseInt(colours[role].slice(3, 5), 16) < 140 ? "#fff" : COLOURS.ink[0];
          pen.fillText(label, left + 4, top + height / 2 + 0.5);
        }
      }
      if (critical[at] && left + size > underlined) {
        Object.assign(pen, { globalAlpha: 1, fillStyle: colours.bad });
        pen.fillRect(left, top + height, Math.max(size, 1), Math.min(2, laneHeight / 2));
        underlined = left + Math.max(size, 1);
      }
    }
    pen.globalAlpha = 1;
    return marks;
  }

  function paintAxis(pen, colours, height) {
    const [from, to] = [timeAt(gutter), timeAt(gutter + width)];
    pen.clearRect(0, 0, gutter + width + 8, AXIS - 1);
    pen.fillStyle = colours.muted;
    pen.fillText(block.clock, 0, 9);
    for (const time of ticks(from, to, width / 100)) {
      const [x, text] = [gutter + ((time - from) / (to - from)) * width, timeText(time, to, 10)];
      if (x + pen.measureText(text).width + 4 < gutter + width) pen.fillText(text, x + 4, 9);
      pen.fillRect(x, 3, 1, AXIS - 6);
    }
    const written = []; // a collective may run beside another step, and their names must not collide
    for (const [name, begin, end] of block.operations) {
      const [left, right] = [begin, end].map((time) => gutter + Math.min(Math.max((time - from) / (to - from), 0), 1) * width);
      pen.fillStyle = colours.muted;
      if (begin > from && begin < to) pen.fillRect(left, AXIS, 0.5, height);
      const reach = left + pen.measureText(name).width + 8;
      if (reach >= right || written.some(([first, last]) => first < reach && left < last)) continue;
      pen.fillText(name, left + 4, height - 7);
      written.push([left, reach]);
    }
  }

  // Scrolls to the core that has the marked task, if it is out of sight.
  function revealMark() {
    const { task, operation, laneStarts } = data;
    const at = task.findIndex((each, place) => each === block.mark?.task && (operation?.[place] ?? 0) === block.mark.operation);
    const top = laneStarts.findLastIndex((first) => first <= at) * laneHeight;
    const inView = top >= scroller.scrollTop && top + 4 * laneHeight < scroller.scrollTop + scroller.clientHeight;
    if (at >= 0 && !inView) scroller.scrollTop = top;
  }

  function draw() {
    frame = 0;
    if (!el.clientWidth) return;
    const lanes = block.lanes.length;
    const footer = block.operations.length ? 16 : 2;
    laneHeight = Math.min(22, Math.max(block.thinnest, Math.floor((block.height - AXIS - footer) / lanes)));
    const whole = AXIS + lanes * laneHeight + footer;
    const height = Math.min(block.height, whole);
    [scroller.style.height, extent.style.height] = [`${height}px`, `${whole}px`];
    const colours = palette(el);
    const pen = blankPen(canvas, scroller.clientWidth, height);
    gutter = 128;
    width = scroller.clientWidth - gutter - 6;
    const marks = [];
    let labelled = -Infinity;
    for (let lane = Math.floor(scroller.scrollTop / laneHeight); lane < lanes; lane++) {
      const top = AXIS + lane * laneHeight - scroller.scrollTop;
      if (top > height) break;
      const [core, pipe] = block.lanes[lane];
      const opensCore = core !== block.lanes[lane - 1]?.[0];
      pen.fillStyle = colours.line;
      if (opensCore && laneHeight > 8) pen.fillRect(0, top - 1, gutter + width, 1);
      if (top - labelled >= 11) {
        labelled = top;
        pen.fillStyle = colours.ink;
        if (opensCore || top <= AXIS) pen.fillText(core, 0, top + laneHeight / 2);
        Object.assign(pen, { fillStyle: colours.muted, textAlign: "right" });
        pen.fillText(pipe, gutter - 8, top + laneHeight / 2);
        pen.textAlign = "left";
      }
      marks.push(...paintLane(pen, colours, lane, top));
    }
    for (const mark of marks) outline(pen, colours, ...mark);
    if (block.operations.length) pen.clearRect(0, height - footer + 1, gutter + width + 8, footer);
    paintAxis(pen, colours, height);
    setText(more, whole > height ? `${number(lanes)} lanes: scroll for the rest` : "");
    el.dataset.marked = marks.length;
    el.dataset.view = view;
  }

  // The slice under the pointer, or the gap before slice `at`.
  const hit = (event) => {
    const lane = Math.floor((event.offsetY - AXIS + scroller.scrollTop) / laneHeight);
    if (event.offsetY < AXIS || event.offsetX < gutter || lane >= block.lanes.length) return null;
    const at = firstAfter(data, lane, timeAt(event.offsetX - 1));
    const last = at === data.laneStarts[lane + 1];
    return { lane, at, last, gap: last || data.start[at] > timeAt(event.offsetX + 1) };
  };
  const describe = ({ lane, at, last, gap }) => {
    const { start, duration, task, step, wait } = data;
    const where = block.lanes[lane].join(" ");
    if (last) return ["Idle", where, "Nothing more is drawn on this lane"];
    const reason = block.reasons[wait[at]];
    if (gap) {
      const since = at > data.laneStarts[lane] ? start[at - 1] + duration[at - 1] : 0;
      return [`Idle for ${timeText(start[at] - since)}`, where, reason ?? "No task is ready for it yet"];
    }
    return [
      block.kinds[data.kind[at]][0],
      [block.operations[data.operation?.[at]]?.[0], where].filter(Boolean).join(", "),
      `${timeText(duration[at])}, from ${timeText(start[at], start[at], 5)} (${block.clock})`,
      [task[at] >= 0 && `task ${number(task[at])}`, step[at] >= 0 && `step ${number(step[at])}`].filter(Boolean).join(", "),
      data.critical[at] && "On the critical path",
      reason && `Idle before it: ${reason}`,
    ];
  };

  scroller.addEventListener("scroll", redraw);
  canvas.addEventListener("wheel", (event) => {
    const size = view[1] - view[0];
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-0.5, Math.min(0.5, event.deltaY / 100))), Math.max(0, event.offsetX - gutter) / width);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) show(view[0] + (event.deltaX / width) * size, size);
    else return;
    event.preventDefault();
  }, { passive: false });
  canvas.addEventListener("pointerdown", (event) => {
    drag = { x: event.clientX, from: view[0], moved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    const size = view[1] - view[0];
    if (drag) drag.moved ||= Math.abs(event.clientX - drag.x) > CLICK_SLACK;
    if (drag?.moved) show(drag.from - ((event.clientX - drag.x) / width) * size, size);
    const found = !drag?.moved && hit(event);
    showTip(event, found && describe(found));
  });
  canvas.addEventListener("pointerup", (event) => {
    const found = !drag?.moved && hit(event);
    drag = null;
    if (!found || found.gap || !block.live || data.task[found.at] < 0) return;
    context.send(block.key, [data.operation?.[found.at] ?? 0, data.task[found.at], data.step[found.at]]);
  });
  canvas.addEventListener("dblclick", (event) => zoom(0.25, Math.max(0, event.offsetX - gutter) / width));

  const update = whenChanged((next) => {
    if (block?.lanes.length !== next.lanes.length) view = [0, 1];
    const moved = block && (block.mark?.task !== next.mark?.task || block.mark?.operation !== next.mark?.operation);
    block = next;
    data = context.unpack(block);
    const items = block.legend.map(([text, colour]) => make("span", "", swatch(colour), text));
    if (data.critical.includes(1)) items.push(make("span", "", make("i", "swatch underline"), "critical path"));
    legend.replaceChildren(...items);
    detail.hidden = !block.detail;
    Object.assign(canvas, { role: "img", ariaLabel: `${block.clock} timeline of ${timeText(block.span)}` });
    Object.assign(el.dataset, { slices: data.start.length, span: block.span });
    draw();
    if (moved && !el.matches(":hover")) revealMark();
  });
  return { el, update, dispose: watch(el, redraw) };
};
