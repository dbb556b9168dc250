// This is the panel with which a video is marked. A label's key starts an interval and ends it, labels a
// selected range, or labels the whole video.

/** @import {Mark} from "./marks.js" */
import { box, button, clock, element, hint, menu, problem, swatch } from "./dom.js";
import { KEYS, change, colourOf, events, labels, queue, read, setLabels, step } from "./marks.js";

const LONG_SECONDS = 20;

/** @typedef {{time: () => number, range: () => [number, number] | null, marked: (whole: boolean) => void, draw: () => void}} Player */

export class Marker {
  /** @type {Mark[]} */
  saved = [];
  /** @type {{label: string, start: number} | null} The interval that has begun and not ended. */
  open = null;
  #used = new Set();
  #keys = box("keys");
  #status = element("p", { id: "marked", className: "hint", role: "status" });
  #table = "";

  /** @param {import("./api.js").Item} item @param {Player} player @param {boolean | null} whole @param {AbortSignal} signal */
  constructor(item, player, whole, signal) {
    this.item = item;
    this.player = player;
    this.signal = signal;
    whole ??= (sessionStorage.getItem("whole") ?? `${item.duration < LONG_SECONDS}`) === "true";
    this.mode = menu([["false", "Intervals"], ["true", "The whole video"]], `${whole}`, "What a label marks");
    this.mode.onchange = () => (this.close(), sessionStorage.setItem("whole", this.mode.value), this.mode.blur(), this.#show());
    const name = element("input", { placeholder: "New label", ariaLabel: "New label", maxLength: 100, required: true });
    const form = element("form", { className: "row" }, name, element("button", {}, "Add"));
    form.onsubmit = (event) => {
      event.preventDefault();
      if (name.value.trim()) setLabels([...labels(), name.value.trim().replace(/\s+/g, " ")]);
      form.reset();
      name.blur();
      this.#show();
    };
    const history = box("row", button("Undo", () => this.undo()), button("Redo", () => step("redo")));
    this.element = box("marker", box("row", element("h2", {}, "Labels"), this.mode), this.#keys, form, history, this.#status);
    events.addEventListener("saved", (event) => this.#apply(/** @type {CustomEvent} */ (event).detail), { signal });
    events.addEventListener("queued", () => (queue.length ? this.#show() : this.refresh()), { signal });
    addEventListener("focus", () => this.refresh(), { signal }); // the table may have changed meanwhile
    addEventListener("pagehide", () => this.close(), { signal });
    signal.addEventListener("abort", () => this.close());
  }

  /** @param {{removed: Mark[], added: Mark[]}} answer */
  #apply({ removed, added }) {
    const gone = new Set(removed.map(({ video, start, end }) => `${[start, end, video]}`));
    this.saved = [...this.saved, ...added].filter((mark) => mark.video === this.item.video && (added.includes(mark) || !gone.has(`${[mark.start, mark.end, mark.video]}`)));
  }

  async refresh() {
    try {
      const summary = await read(this.item.key, this.signal);
      [this.saved, this.#table, this.#used] = [summary.marks, summary.table, new Set(summary.labels.map(([name]) => name))];
      this.#show();
    } catch (error) {
      this.#status.replaceChildren(problem(error));
    }
  }

  /** Return this video's marks that are not on disk yet. */
  get pending() {
    return queue.flatMap((waiting) => waiting.add ?? []).filter((mark) => mark.video === this.item.video);
  }

  #show() {
    const whole = [...this.saved, ...this.pending].findLast((mark) => mark.end === null)?.label;
    const keys = labels().map((label, n) => {
      const pressed = label === (this.mode.value === "true" ? whole : this.open?.label);
      const made = button("", () => this.press(label), { ariaPressed: `${pressed}` });
      made.append(element("kbd", {}, KEYS[n] ?? ""), swatch(colourOf(label)), label);
      const remove = button("×", () => (setLabels(labels().filter((other) => other !== label)), this.#show()), { ariaLabel: `Remove ${label}` });
      return box("key", made, ...(this.#used.has(label) ? [] : [remove]));
    });
    this.#keys.replaceChildren(...(keys.length ? keys : [hint("Add a label, and then press its key while the video plays.")]));
    const state = queue.length ? "Saving…" : this.saved.length ? `Saved in ${this.#table}.` : `Marks go into ${this.#table}.`;
    this.#status.textContent = this.open ? `“${this.open.label}” began at ${clock(this.open.start)}. Press its key again to end it.` : state;
    this.player.draw();
  }

  /** Mark a range or, without one, the whole video. It may replace what is shown, and nothing else. */
  add(/** @type {string} */ label, /** @type {[number, number] | null} */ range) {
    const [start, end] = range ?? [null, null];
    change({ add: [{ video: this.item.video, label, start, end }], over: [...this.saved] });
  }

  /** End the open interval, if there is one. */
  close() {
    const [open, now] = [this.open, this.player.time()];
    this.open = null;
    if (open && Math.abs(now - open.start) >= 0.02) this.add(open.label, [Math.min(open.start, now), Math.max(open.start, now)]);
    else if (open) this.#show();
  }

  /** @param {string} label */
  press(label) {
    const [range, before] = [this.player.range(), this.open?.label];
    if (!before && (range || this.mode.value === "true")) {
      this.add(label, range);
      return this.player.marked(!range);
    }
    this.close();
    if (label !== before) this.open = { label, start: this.player.time() };
    this.#show();
  }

  undo() {
    if (!this.open) return step("undo");
    this.open = null;
    this.#show();
  }
}
