// Layout, text and tables.
import { childList, make, renderers, setText, swatch, whenChanged } from "./dom.js";

renderers.box = (context) => {
  const el = make("div");
  const children = childList(el, context);
  const update = (block) => {
    if (block.opensView && !el.className) el.getRootNode().host?.closest(".ts-view")?.scrollTo(0, 0);
    el.className = block.style;
    if (block.style === "message") el.role = "alert";
    if (block.state) el.dataset.state = block.state;
    el.style.setProperty("--widths", block.widths?.map((width) => `minmax(0, ${width}fr)`).join(" ") ?? "");
    children.update(block.children);
  };
  return { el, update, dispose: children.dispose };
};

renderers.card = (context) => {
  const [title, caption, bar, body] = [make("h2"), make("p", "caption"), make("div", "line"), make("div", "stack")];
  const [tools, children] = [childList(bar, context), childList(body, context)];
  const update = (block) => {
    setText(title, block.title);
    setText(caption, block.caption);
    tools.update(block.tools);
    children.update(block.children);
  };
  const el = make("section", "card", make("header", "", title, bar), caption, body);
  return { el, update, dispose: children.dispose };
};

renderers.group = (context) => {
  const [title, note, body] = [make("span"), make("small"), make("div", "fields")];
  const el = make("details", "group", make("summary", "", title, note), body);
  const children = childList(body, context);
  let fresh = true;
  const update = (block) => {
    if (fresh) el.open = !block.folded;
    fresh = false;
    setText(title, block.title);
    setText(note, block.note);
    children.update(block.children);
  };
  return { el, update, dispose: children.dispose };
};

renderers.text = () => {
  const el = make("p");
  const update = (block) => {
    setText(el, block.text);
    el.className = block.tone;
  };
  return { el, update };
};

renderers.anchor = () => {
  const el = Object.assign(make("a"), { target: "_blank", rel: "noreferrer" });
  const update = (block) => {
    setText(el, block.text);
    el.className = block.style ?? "";
    if (/^(https:\/\/|\/(tune\/)?\?)/.test(block.address)) el.href = block.address; // a report, or one of our pages
  };
  return { el, update };
};

renderers.placeholder = () => {
  const el = make("div");
  const update = (block) => {
    setText(el, block.text);
    el.className = `placeholder ${block.tone}`;
    el.style.minHeight = `${block.height}px`;
  };
  return { el, update };
};

renderers.stat = () => {
  const parts = { label: make("div", "label"), value: make("div", "value"), note: make("div", "note") };
  const el = make("div", "stat", ...Object.values(parts));
  const update = (block) => {
    for (const [name, part] of Object.entries(parts)) setText(part, block[name]);
    parts.value.className = `value ${block.tone}`;
    el.title = block.hint;
  };
  return { el, update };
};

renderers.progress = () => {
  const el = make("progress");
  return { el, update: (block) => (el.value = block.share) };
};

function tableCell(content, align) {
  const cell = typeof content === "string" ? { text: content } : content;
  const el = make("td", [align, cell.tone, cell.code && "code", cell.wrap && "wrap"].filter(Boolean).join(" "));
  if (cell.indent) el.style.paddingLeft = `${8 + 18 * cell.indent}px`;
  if (cell.swatch) el.append(swatch(cell.swatch));
  if (cell.share === undefined) {
    el.append(cell.text);
    return el;
  }
  const fill = swatch(cell.colour);
  fill.style.width = `${100 * cell.share}%`;
  el.classList.add("with-bar");
  el.append(make("div", "", make("span", "track", fill), make("span", "amount", cell.text)));
  return el;
}

// A kernel's long parameter names may wrap after an underscore, so that the times still fit beside them.
const breakable = (name) => name.split(/(?<=_)/).flatMap((piece) => [piece, make("wbr")]);

renderers.table = (context) => {
  const el = make("div", "table");
  const update = whenChanged((block) => {
    const head = make("tr", "", ...block.headings.map((text, place) => make("th", block.align[place], ...breakable(text))));
    const rows = block.rows.map((cells, index) => {
      const row = make("tr", index === block.chosen ? "chosen" : "");
      row.append(...cells.map((cell, place) => tableCell(cell, block.align[place])));
      if (block.live) {
        row.tabIndex = 0;
        row.onclick = () => context.send(block.key, index);
        row.onkeydown = (event) => event.key === "Enter" && row.click();
      }
      return row;
    });
    for (const [place, heading] of block.sortable ? [...head.children].entries() : []) {
      heading.tabIndex = 0;
      heading.onclick = () => context.send(block.key, { heading: place });
      heading.onkeydown = (event) => event.key === "Enter" && heading.click();
    }
    head.hidden = !block.headings.length;
    el.replaceChildren(make("table", "", make("thead", "", head), make("tbody", "", ...rows)));
  });
  return { el, update };
};
