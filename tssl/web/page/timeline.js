// The timeline under the player shows thumbnails and tracks of a stretch of the video, which follows the playhead.

import { picture } from "./cards.js";
import { box, button, clock, element } from "./dom.js";

/**
 * @typedef {{start: number, end: number, text: string, colour: string, strength?: number, pending?: boolean, choose?: () => void}} Span
 * @typedef {{seek: (time: number) => void, select: (range: [number, number] | null) => void}} Handlers
 */

const USUAL_SECONDS = 120;
const LEAST_SECONDS = 2;
const THUMBNAIL_PIXELS = 96;

export class Timeline {
  /** @type {Map<string, Span[] | Node>} A node stands in for a track that has nothing yet. */
  #tracks = new Map();
  /** @type {[number, number] | null} */
  #range = null;
  /** @type {Map<string, HTMLElement>} */
  #pictures = new Map();
  /** @type {WeakMap<EventTarget, Span>} */
  #spans = new WeakMap();
  #names = box("names");
  #rows = box("rows");
  #playhead = box("playhead");
  #selection = box("selection");
  #ends = [element("span"), element("span")];
  #time = 0;
  #showsPictures = false;

  /** @param {import("./api.js").Item} item @param {number} start @param {string[]} names @param {Handlers} handlers */
  constructor(item, start, names, handlers) {
    this.item = item;
    this.duration = Math.max(item.duration, 0.1);
    this.length = Math.min(this.duration, this.duration > 2 * USUAL_SECONDS ? USUAL_SECONDS : Infinity);
    this.from = this.#clamped(start - this.length / 4);
    this.area = box("area", this.#rows, this.#selection, this.#playhead);
    const zoom = [button("−", () => this.zoom(2), { ariaLabel: "Zoom out" }), button("+", () => this.zoom(0.5), { ariaLabel: "Zoom in" })];
    this.element = box("timeline", this.#names, this.area, box("zoom", ...zoom), box("ends", ...this.#ends));
    for (const name of names) this.#tracks.set(name, []);
    this.#listen(handlers);
    this.#draw();
  }

  /** @param {number} from */
  #clamped = (from) => Math.max(0, Math.min(from, this.duration - this.length));

  /** @type {(node: HTMLElement, start: number, end?: number) => HTMLElement} */
  #place = (node, start, end) => {
    const [left, right] = [start, end ?? start].map((time) => (100 * (time - this.from)) / this.length);
    Object.assign(node.style, { left: `${left}%` }, end === undefined ? {} : { width: `${right - left}%` });
    return node;
  };

  /** @param {Handlers} handlers */
  #listen({ seek, select }) {
    const timeAt = (/** @type {MouseEvent} */ event) => {
      const { left, width } = this.area.getBoundingClientRect();
      return this.from + this.length * Math.min(1, Math.max(0, (event.clientX - left) / width));
    };
    this.area.onpointerdown = (down) => {
      if (down.button || /** @type {Element} */ (down.target).closest("button")) return;
      const [anchor, span] = [timeAt(down), down.target && this.#spans.get(down.target)];
      let dragged = false;
      this.area.setPointerCapture(down.pointerId);
      this.area.onpointermove = (move) => {
        dragged ||= Math.abs(move.clientX - down.clientX) > 4;
        if (dragged) this.mark([Math.min(anchor, timeAt(move)), Math.max(anchor, timeAt(move))]);
      };
      this.area.onpointerup = this.area.onpointercancel = ({ type }) => {
        this.area.onpointermove = this.area.onpointerup = this.area.onpointercancel = null;
        if (dragged || type === "pointercancel") select(this.#range && this.#range[1] > this.#range[0] ? this.#range : null);
        else if (span?.choose) span.choose();
        else (select(null), seek(anchor));
      };
    };
    this.area.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.deltaX) return; // the plain wheel scrolls the page
      event.preventDefault();
      if (event.ctrlKey) return this.zoom(event.deltaY > 0 ? 1.25 : 0.8, timeAt(event));
      this.from = this.#clamped(this.from + (event.deltaX * this.length) / this.area.clientWidth);
      this.#draw();
    }, { passive: false });
  }

  /** Thumbnails lie on a grid of times, so that most of them stay when the stretch moves. */
  #thumbnails() {
    const step = 2 ** Math.ceil(Math.log2((this.length * THUMBNAIL_PIXELS) / (this.area.clientWidth || 800)) - 0.5);
    const shown = new Map();
    for (let time = Math.floor(this.from / step) * step; this.#showsPictures && time < this.from + this.length; time += step) {
      const key = `${time}+${step}`;
      shown.set(key, this.#place(this.#pictures.get(key) ?? picture(`video=${this.item.key}`, time + step / 2), time, time + step));
    }
    this.#pictures = shown;
    return box("thumbnails", ...shown.values());
  }

  /** @param {Span} span */
  #block(span) {
    const title = `${span.text} ${clock(span.start)} to ${clock(span.end)}`.trim();
    const made = element("div", { className: span.pending ? "span pending" : "span", title }, span.text);
    const strength = Math.min(1, Math.max(0, span.strength ?? 1));
    Object.assign(made.style, { backgroundColor: `color-mix(in srgb, ${span.colour} ${35 + 65 * strength}%, Canvas)`, color: strength < 0.7 ? "CanvasText" : "", textShadow: strength < 0.7 ? "none" : "" });
    this.#spans.set(made, span);
    return this.#place(made, Math.max(span.start, this.from), Math.min(span.end, this.from + this.length));
  }

  #draw() {
    const visible = (/** @type {Span} */ span) => span.end > this.from && span.start < this.from + this.length;
    const rows = [...this.#tracks].map(([name, spans]) => {
      const content = Array.isArray(spans) ? spans.filter(visible).map((span) => this.#block(span)) : [spans];
      return element("div", { className: "track", ariaLabel: name, role: "group" }, ...content);
    });
    this.#names.replaceChildren(box("thumbnails"), ...[...this.#tracks.keys()].map((name) => box("track", name)));
    this.#rows.replaceChildren(this.#thumbnails(), ...rows);
    [this.#ends[0].textContent, this.#ends[1].textContent] = [clock(this.from), clock(this.from + this.length)];
    this.#place(this.#playhead, this.#time);
    this.mark(this.#range);
  }

  /** Call this once the video plays, which the pictures would otherwise hold up. */
  showPictures() {
    this.#showsPictures = true;
    this.#draw();
  }

  /** @param {string} name @param {Span[] | Node} spans */
  set(name, spans) {
    this.#tracks.set(name, spans);
    this.#draw();
  }

  /** @param {[number, number] | null} range */
  mark(range) {
    this.#range = range;
    this.#selection.hidden = !range;
    if (range) this.#place(this.#selection, ...range);
  }

  /** @param {number} factor */
  zoom(factor, centre = this.#time) {
    const through = (centre - this.from) / this.length;
    this.length = Math.min(this.duration, Math.max(LEAST_SECONDS, this.length * factor));
    this.from = this.#clamped(centre - through * this.length);
    this.#draw();
  }

  /** @param {number} time */
  follow(time) {
    this.#place(this.#playhead, (this.#time = time));
    const from = this.#clamped(time - this.length / 10);
    if ((time >= this.from && time <= this.from + this.length) || from === this.from) return;
    this.from = from;
    this.#draw();
  }
}
