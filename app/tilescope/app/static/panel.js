// The widget's entry point. panel.py joins these modules, and defines COLOURS from theme.py.
import { openChannel } from "./channel.js";
import { childList, make } from "./dom.js";

function render({ model, el }) {
  const root = make("div");
  el.append(root);
  const channel = openChannel(model, (busy) => (root.ariaBusy = String(busy)));
  const children = childList(root, channel);
  let queued = false, drawings = 0;

  const draw = async () => {
    queued = false;
    const [drawing, tree] = [++drawings, model.get("tree")];
    const arrays = await channel.arraysOf(tree);
    if (drawing !== drawings) return; // a newer tree came meanwhile, or the widget went
    const { role, blocks } = JSON.parse(tree);
    root.className = `panel ${role}`;
    channel.settle(arrays);
    children.update(blocks);
  };
  // One message sets several traits, one after another.
  const drawSoon = () => {
    if (!queued) queueMicrotask(draw);
    queued = true;
  };
  for (const trait of ["tree", "answered"]) model.on(`change:${trait}`, drawSoon);
  draw();
  return () => {
    drawings++;
    channel.close();
    children.dispose();
  };
}

export default { render };
