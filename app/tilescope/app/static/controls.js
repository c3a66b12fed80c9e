// Inputs. While the visitor's own change is on its way, the server's older value is not written over it.
import { make, renderers, setText } from "./dom.js";

function labelled(className, input) {
  const words = make("span");
  const name = make("span", "name", words);
  const el = make("label", `control ${className}`, name, input);
  const describe = (block) => {
    setText(words, block.label);
    name.hidden = !block.label;
    el.title = block.hint ?? "";
    input.setAttribute("aria-label", block.label || block.key);
  };
  return { el, name, describe };
}

renderers.entry = (context) => {
  const input = Object.assign(make("input"), { type: "text", spellcheck: false, autocomplete: "off" });
  const slider = Object.assign(make("input"), { type: "range", min: 0, step: 1 });
  const { el, name, describe } = labelled("entry", input);
  const unit = make("small");
  name.append(unit);
  el.append(slider);
  let block, typing = false, dragging = false;

  input.addEventListener("input", () => (typing = true));
  input.addEventListener("blur", () => (typing = false));
  input.addEventListener("change", () => {
    typing = false;
    context.send(block.key, input.value);
  });
  // A text box would turn the line breaks of a pasted column into nothing, or into spaces.
  input.addEventListener("paste", (event) => {
    const pasted = event.clipboardData.getData("text").trim();
    if (!pasted.includes("\n")) return;
    event.preventDefault();
    input.value = pasted.replace(/\s*\n\s*/g, "; ");
    typing = false;
    context.send(block.key, pasted);
  });
  slider.addEventListener("pointerdown", () => (dragging = true));
  for (const type of ["pointerup", "pointercancel"]) slider.addEventListener(type, () => (dragging = false));
  slider.addEventListener("input", () => {
    input.value = block.stops[slider.value];
    context.send(block.key, input.value);
  });

  const update = (next) => {
    block = next;
    describe(block);
    setText(unit, block.unit);
    input.placeholder = block.placeholder ?? "";
    slider.hidden = !block.stops;
    slider.setAttribute("aria-label", `${block.label} slider`);
    el.classList.toggle("wide", Boolean(block.wide));
    el.classList.toggle("automatic", block.value === "");
    if (block.stops) slider.max = block.stops.length - 1;
    if (context.waiting(block.key)) return;
    if (!typing) input.value = block.value;
    if (block.stops && !dragging) slider.value = block.position;
  };
  return { el, update };
};

renderers.select = (context) => {
  const select = make("select");
  const { el, describe } = labelled("choice", select);
  let block, listed = "";
  select.addEventListener("change", () => context.send(block.key, select.value));
  const update = (next) => {
    block = next;
    describe(block);
    if (listed !== (listed = JSON.stringify(block.options))) {
      select.replaceChildren(...block.options.map(([value, label]) => new Option(label, value)));
    }
    if (!context.waiting(block.key)) select.value = block.value;
  };
  return { el, update };
};

function buttonRow(className, context) {
  const el = make("div", className);
  el.role = "tablist";
  let block, listed = "";
  const mark = (value) => {
    for (const button of el.children) button.ariaSelected = String(button.value === value);
  };
  const update = (next) => {
    block = next;
    Object.assign(el, { title: block.hint, ariaLabel: block.label });
    if (listed !== (listed = JSON.stringify(block.options))) {
      const buttons = block.options.map(([value, label]) => Object.assign(make("button", "", label), { value, role: "tab" }));
      el.replaceChildren(...buttons);
    }
    if (!context.waiting(block.key)) mark(block.value);
  };
  el.addEventListener("click", ({ target }) => {
    if (target === el) return;
    mark(target.value);
    context.send(block.key, target.value);
  });
  return { el, update };
}
renderers.segments = (context) => buttonRow("segments", context);
renderers.tabs = (context) => buttonRow("tabs", context);

renderers.toggle = (context) => {
  const input = Object.assign(make("input"), { type: "checkbox" });
  const { el, describe } = labelled("toggle", input);
  let block;
  input.addEventListener("change", () => context.send(block.key, input.checked));
  const update = (next) => {
    describe((block = next));
    if (!context.waiting(block.key)) input.checked = block.value;
  };
  return { el, update };
};

renderers.button = (context) => {
  const el = make("button");
  const update = (block) => {
    setText(el, block.label);
    Object.assign(el, { className: `button ${block.style}`, title: block.hint });
    el.onclick = () => context.send(block.key, null, { merge: false });
  };
  return { el, update };
};

renderers.upload = (context) => {
  const input = Object.assign(make("input"), { type: "file", hidden: true });
  const button = make("button", "button");
  let block;
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", async () => {
    const [file] = input.files;
    button.disabled = true;
    if (file) await context.upload(block.key, file, block.limit);
    button.disabled = false;
    input.value = ""; // so that the same file can be chosen again
  });
  const update = (next) => {
    block = next;
    setText(button, block.label);
    button.title = block.hint;
    input.accept = block.accept;
  };
  return { el: make("span", "upload", button, input), update };
};

// Keeps the address bar on the present experiment, without filling the history, and copies it.
renderers.link = () => {
  const el = make("button", "button", "Copy link");
  el.title = "A link that opens this experiment";
  let query = "", timer;
  const write = () => history.replaceState(history.state, "", `${location.pathname}?${query}`);
  el.addEventListener("click", async () => {
    write();
    const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
    el.textContent = copied ? "Copied" : "It is in the address bar";
    setTimeout(() => (el.textContent = "Copy link"), 1500);
  });
  const update = (block) => {
    const first = !query;
    if (query === (query = block.query) || first) return;
    clearTimeout(timer);
    timer = setTimeout(write, 250); // browsers limit how often the address may change
  };
  return { el, update };
};
