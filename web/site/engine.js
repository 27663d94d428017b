// The page's end of the worker. A worker that crashes is replaced, and has then lost its models.
export class Engine {
  #worker;
  #waiting = new Map();
  #calls = 0;

  constructor(onProgress) {
    this.onProgress = onProgress;
  }

  // Resolves to the reply, which has `error` if the call failed, and `crashed` too if the worker did.
  call(name, ...values) {
    this.#worker ??= this.#started();
    const id = ++this.#calls;
    this.#worker.postMessage({ id, name, values });
    return new Promise((resolve) => this.#waiting.set(id, resolve));
  }

  #started() {
    const worker = new Worker("worker.js", { type: "module" });
    worker.onerror = (event) => this.#crashed(event.message ?? "its files could not be loaded");
    worker.onmessage = ({ data }) => {
      if (data.progress) return this.onProgress(data.progress);
      if (data.crash) return this.#crashed(data.crash);
      this.#waiting.get(data.id)(data.reply);
      this.#waiting.delete(data.id);
    };
    return worker;
  }

  #crashed(cause) {
    this.#worker?.terminate();
    this.#worker = undefined;
    const error = `edgemeter stopped (${cause}). Choose the file again, or use the command.`;
    for (const resolve of this.#waiting.values()) resolve({ error, crashed: true });
    this.#waiting.clear();
  }
}
