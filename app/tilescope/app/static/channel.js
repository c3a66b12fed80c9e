// Talks to panel.py. One batch of events is on its way at a time; a newer value replaces a waiting one.

const PIECE_BYTES = 4 << 20;
const REPEAT_MS = 10_000; // a batch is lost if the connection drops; the server takes each only once
const ARRAY_TYPES = {
  uint8: Uint8Array, bool: Uint8Array, int16: Int16Array, int32: Int32Array, float32: Float32Array, float64: Float64Array,
};

const bytesOf = (view) => new Uint8Array(view.buffer ?? view, view.byteOffset, view.byteLength);

async function inflate(view) {
  const stream = new Response(bytesOf(view)).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

function download(name, content) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(new Blob([content])) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function openChannel(model, onBusy) {
  const name = Math.random().toString(36).slice(2);
  let waiting = [], sent = [], batches = 0, repeating, plotlyArrived;
  let arrays = {}; // of the tree that is drawn, by digest

  const flush = () => {
    if (!sent.length && waiting.length) {
      // A batch has one set of buffers, so it ends at the first piece of a file.
      sent = waiting.splice(0, waiting.findIndex((event) => event.buffer) + 1 || waiting.length);
      const events = sent.map(({ key, value }) => ({ key, value }));
      const [batch, buffers] = [`${name}-${++batches}`, sent.flatMap((event) => event.buffer ?? [])];
      const post = () => model.send({ batch, events }, undefined, buffers);
      post();
      repeating = setInterval(post, REPEAT_MS);
    }
    onBusy(sent.length > 0);
  };
  const send = (key, value, { merge = true, buffer } = {}) =>
    new Promise((done) => {
      if (merge && waiting.at(-1)?.key === key) waiting.pop().done();
      waiting.push({ key, value, buffer, done });
      flush();
    });

  model.on("msg:custom", (message, buffers) => {
    if (message.download) download(message.download, bytesOf(buffers[0]));
    if (message.plotly) plotlyArrived(URL.createObjectURL(new Blob([bytesOf(buffers[0])], { type: "text/javascript" })));
  });

  return {
    send,
    close: () => clearInterval(repeating),
    waiting: (key) => [...sent, ...waiting].some((event) => event.key === key),
    // The arrays that a tree names, inflated.
    async arraysOf(tree) {
      const named = Object.entries(model.get("arrays")).filter(([digest]) => tree.includes(digest));
      const open = async ([digest, view]) => [digest, arrays[digest] ?? (digest.endsWith(".deflated") ? await inflate(view) : view)];
      return Object.fromEntries(await Promise.all(named.map(open)));
    },
    // Called when the server has drawn.
    settle(itsArrays) {
      arrays = itsArrays;
      if (model.get("answered") === `${name}-${batches}`) {
        clearInterval(repeating);
        for (const event of sent.splice(0)) event.done();
      }
      flush();
    },
    async upload(key, file, limit) {
      const end = file.size > limit ? 0 : file.size; // of a file that is too large, only the size is sent
      for (let offset = 0; offset === 0 || offset < end; offset += PIECE_BYTES) {
        const buffer = new DataView(await file.slice(offset, Math.min(offset + PIECE_BYTES, end)).arrayBuffer());
        await send(key, { name: file.name, size: file.size, offset }, { merge: false, buffer });
      }
    },
    // A block's packed arrays, by field.
    unpack(block) {
      const packed = Object.entries(block).filter(([, field]) => field?.array);
      return Object.fromEntries(
        packed.map(([field, { array, dtype }]) => [field, new ARRAY_TYPES[dtype](bytesOf(arrays[array]).slice().buffer)]),
      );
    },
    plotly() {
      return (window.tilescopePlotly ??= new Promise((loaded) => {
        plotlyArrived = (src) => {
          document.head.append(Object.assign(document.createElement("script"), { src, onload: () => loaded(window.Plotly) }));
        };
        const served = document.querySelector("meta[name=plotly]"); // in a notebook it comes as a message
        if (served) plotlyArrived(served.content);
        else model.send({ need: "plotly" });
      }));
    },
  };
}
