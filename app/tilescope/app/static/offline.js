// Stands in for the server in an exported lesson: each setting of a section's controls was drawn beforehand.
// offline.py puts this after the widget's own code, which defines `render`.
const lesson = JSON.parse(document.getElementById("lesson").textContent);
const decode = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const arrays = Object.fromEntries(Object.entries(lesson.arrays).map(([digest, text]) => [digest, decode(text)]));

for (const { controls, labels, trees } of lesson.sections) {
  const listeners = {};
  let answered = "";
  const model = {
    get: (trait) => ({ tree: trees[labels.join("\n")], arrays, answered })[trait],
    on: (event, listener) => (listeners[event] = listener),
    send({ batch, events }) {
      for (const { key, value } of events) labels[controls.indexOf(key)] = value;
      answered = batch;
      listeners["change:tree"]();
    },
  };
  render({ model, el: document.body });
}
