// A scatter plot writes its points straight into a canvas's pixels, which keeps 100,000 of them quick without a GPU.

import { element } from "./dom.js";

/**
 * @typedef {[number, number]} Point
 * @typedef {{hover: (index: number, at: Point) => void, click: (index: number) => void, lasso: (polygon: Point[]) => void, moved: () => void}} Handlers
 */

const STRIDE = 4; // numbers for each video, of which the first two are x and y
const REACH = 12; // pixels, within which the pointer is on a point

/** Pack a colour as a canvas's pixel. @type {(channels: number[], alpha?: number) => number} */
export const pixel = ([red, green, blue], alpha = 255) => ((alpha << 24) | (blue << 16) | (green << 8) | red) >>> 0;

export class Scatter {
  canvas = element("canvas", { tabIndex: 0, ariaLabel: "The map of all videos" });
  lassoing = false;
  /** @type {Point[]} */
  polygon = [];
  #image = new ImageData(1, 1);
  #drawing = false;

  /** @param {Float32Array} rows @param {number[]} view The centre's x and y, and the zoom. @param {Handlers} handlers */
  constructor(rows, view, handlers) {
    this.rows = rows;
    this.view = view;
    this.handlers = handlers;
    this.count = rows.length / STRIDE;
    this.colours = new Uint32Array(this.count);
    this.#listen();
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** Return the pixels in one unit of the map, and the pixel of its origin. */
  #frame() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = 0.92 * Math.min(width, height) * this.view[2];
    return [scale, width / 2 - scale * this.view[0], height / 2 - scale * this.view[1]];
  }

  /** @type {(event: MouseEvent) => Point} */
  #at({ offsetX, offsetY }) {
    const [scale, left, top] = this.#frame();
    return [(offsetX - left) / scale, (offsetY - top) / scale];
  }

  /** @param {Point} point */
  #nearest([x, y]) {
    let [best, least] = [-1, (REACH / this.#frame()[0]) ** 2];
    for (let n = 0; n < this.count; n++) {
      const distance = (this.rows[STRIDE * n] - x) ** 2 + (this.rows[STRIDE * n + 1] - y) ** 2;
      if (distance < least) [best, least] = [n, distance];
    }
    return best;
  }

  /** Return the points inside the polygon, by the even-odd rule. */
  inside() {
    const { polygon, rows } = this;
    const found = [];
    for (let n = 0; polygon.length > 2 && n < this.count; n++) {
      const [x, y] = [rows[STRIDE * n], rows[STRIDE * n + 1]];
      let odd = false;
      for (let corner = 0, before = polygon.length - 1; corner < polygon.length; before = corner++) {
        const a = polygon[corner], b = polygon[before];
        if (a[1] > y !== b[1] > y && x < a[0] + ((b[0] - a[0]) * (y - a[1])) / (b[1] - a[1])) odd = !odd;
      }
      if (odd) found.push(n);
    }
    return found;
  }

  /** @type {(factor: number, around?: number[]) => void} */
  zoom(factor, [x, y] = this.view) {
    const zoom = Math.min(200, Math.max(0.5, this.view[2] * factor));
    const kept = this.view[2] / zoom;
    this.#show([x + (this.view[0] - x) * kept, y + (this.view[1] - y) * kept, zoom]);
  }

  /** @type {(right: number, down: number) => void} */
  #pan(right, down) {
    const [scale] = this.#frame();
    this.#show([this.view[0] - right / scale, this.view[1] - down / scale, this.view[2]]);
  }

  /** @param {number[]} view */
  #show(view) {
    this.view = view;
    this.handlers.moved();
    this.draw();
  }

  #listen() {
    const { canvas, handlers } = this;
    const hover = (/** @type {PointerEvent} */ event) => handlers.hover(this.#nearest(this.#at(event)), [event.offsetX, event.offsetY]);
    canvas.onpointermove = hover;
    canvas.onpointerleave = () => handlers.hover(-1, [0, 0]);
    canvas.onpointerdown = (down) => {
      const lasso = this.lassoing || down.shiftKey;
      let [last, dragged] = [down, false];
      canvas.setPointerCapture(down.pointerId);
      canvas.onpointermove = (move) => {
        if (move.pointerId !== down.pointerId || Math.hypot(move.clientX - last.clientX, move.clientY - last.clientY) < (lasso || !dragged ? 6 : 0)) return;
        if (lasso) this.polygon = [...(dragged ? this.polygon : [this.#at(down)]), this.#at(move)];
        else this.#pan(move.clientX - last.clientX, move.clientY - last.clientY);
        [last, dragged] = [move, true];
        handlers.hover(-1, [0, 0]);
        this.draw();
      };
      canvas.onpointerup = (up) => {
        [canvas.onpointermove, canvas.onpointerup] = [hover, null];
        if (!dragged) handlers.click(this.#nearest(this.#at(up)));
        else if (lasso) handlers.lasso(this.polygon);
      };
    };
    canvas.addEventListener("wheel", (event) => (event.preventDefault(), this.zoom(Math.exp(-Math.sign(event.deltaY) / 5), this.#at(event))), { passive: false });
    canvas.onkeydown = (event) => {
      const by = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40] }[event.key];
      if (by) (event.preventDefault(), this.#pan(by[0], by[1]));
    };
  }

  draw() {
    if (!this.#drawing) requestAnimationFrame(() => this.#paint());
    this.#drawing = true;
  }

  #paint() {
    this.#drawing = false;
    const { canvas, rows, colours, count } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    const context = canvas.getContext("2d");
    if (!width || !context) return;
    if (this.#image.width !== width || this.#image.height !== height) this.#image = new ImageData((canvas.width = width), (canvas.height = height));
    const pixels = new Uint32Array(this.#image.data.buffer).fill(0);
    const [scale, left, top] = this.#frame();
    const radius = Math.min(5, Math.max(1, Math.round(scale / Math.sqrt(count) / 7)));
    const steps = Array.from({ length: 2 * radius + 1 }, (_, n) => n - radius);
    const disc = Int32Array.from(steps.flatMap((y) => steps.filter((x) => x * x + y * y <= radius * (radius + 0.8)).map((x) => y * width + x)));
    for (let n = 0; n < count; n++) {
      const x = (left + scale * rows[STRIDE * n]) | 0, y = (top + scale * rows[STRIDE * n + 1]) | 0;
      if (x < radius || y < radius || x >= width - radius || y >= height - radius) continue;
      for (let part = 0; part < disc.length; part++) pixels[y * width + x + disc[part]] = colours[n];
    }
    context.putImageData(this.#image, 0, 0);
    context.beginPath();
    for (const [x, y] of this.polygon) context.lineTo(left + scale * x, top + scale * y);
    context.closePath();
    context.strokeStyle = getComputedStyle(canvas).color;
    context.stroke();
  }
}
