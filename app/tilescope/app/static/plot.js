// A plotly figure. plotly.js is large, so it is fetched when the first figure is shown.
import { FONT, isDark, palette, watch } from "./canvas.js";
import { make, renderers, whenChanged } from "./dom.js";

renderers.plot = (context) => {
  const target = make("div");
  const el = make("div", "plot", target);
  let block, Plotly, listening = false;

  const draw = async () => {
    Plotly = await context.plotly();
    if (!el.clientWidth) return;
    const twins = Object.fromEntries(Object.values(COLOURS));
    const dark = isDark(el);
    const figure = JSON.parse(block.figure, (_, value) => (dark && typeof value === "string" && twins[value]) || value);
    const colours = palette(el);
    const layout = {
      ...figure.layout,
      width: el.clientWidth,
      height: block.height,
      paper_bgcolor: colours.card,
      plot_bgcolor: colours.card,
      font: { family: FONT.replace("11px ", ""), size: 11, color: colours.muted },
    };
    await Plotly.react(target, figure.data, layout, { displayModeBar: false, typesetMath: false });
    el.dataset.traces = figure.data.length;
    if (listening) return;
    listening = true;
    target.on("plotly_click", ({ points }) => block.live && context.send(block.key, points[0].customdata ?? null));
  };
  const update = whenChanged((next) => {
    block = next;
    el.style.height = `${block.height}px`;
    draw();
  });
  const stopWatching = watch(el, draw);
  const dispose = () => {
    stopWatching();
    Plotly?.purge(target);
  };
  return { el, update, dispose };
};
