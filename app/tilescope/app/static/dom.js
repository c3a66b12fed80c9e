// Builds elements, and keeps a container's children in step with a list of blocks.

export const renderers = {}; // by block type: (context) => { el, update(block), dispose? }

export function make(tag, className = "", ...children) {
  const el = document.createElement(tag);
  if (className) el.className = className;
  el.append(...children);
  return el;
}

export function setText(el, text) {
  if (el.textContent !== (text ?? "")) el.textContent = text ?? "";
  el.hidden = !text;
}

// A block with the same key and type keeps its element, and so its focus, scroll and zoom.
export function childList(container, context) {
  let shown = new Map();
  const update = (blocks) => {
    const next = new Map();
    blocks.forEach((block, place) => {
      const id = `${block.type}:${block.key || place}`;
      next.set(id, shown.get(id) ?? renderers[block.type](context));
    });
    for (const [id, child] of shown) {
      if (next.has(id)) continue;
      child.dispose?.();
      child.el.remove();
    }
    shown = next;
    [...next.values()].forEach((child, place) => {
      if (container.children[place] !== child.el) container.insertBefore(child.el, container.children[place] ?? null);
      if (blocks[place].key) child.el.dataset.key = blocks[place].key;
      child.update(blocks[place]);
    });
  };
  return { update, dispose: () => update([]) };
}

// For renderers that are slow to redraw. Arrays are named by their digest, so equal text is equal content.
export function whenChanged(update) {
  let last = "";
  return (block) => {
    const text = JSON.stringify(block);
    if (text !== last) update(block);
    last = text;
  };
}

export function swatch(colour) {
  const el = make("i", "swatch");
  el.style.background = `var(--ts-${colour})`;
  return el;
}
