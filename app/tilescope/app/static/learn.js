// What lessons need beyond the other pages: headings and quoted code.
import { make, renderers, setText } from "./dom.js";

renderers.heading = () => {
  const el = make("h1");
  const update = (block) => setText(el, block.text);
  requestAnimationFrame(() => el.closest(".learn") && el.scrollIntoView({ block: "center" })); // a new page starts at its top
  return { el, update };
};

renderers.code = () => {
  const [caption, body] = [make("figcaption"), make("pre")];
  const update = (block) => {
    setText(caption, block.caption);
    setText(body, block.text);
  };
  return { el: make("figure", "quote", caption, body), update };
};
