// A card shows a video or a moment. A click plays it.

/** @import {Item} from "./api.js" */
/** @import {Values} from "./state.js" */
import { request } from "./api.js";
import { box, clock, element, sentence } from "./dom.js";
import { address, keep } from "./state.js";

// A browser opens six connections to one server, and the player must not wait for one behind pictures.
const PICTURES_AT_ONCE = 2;
/** @type {(() => Promise<void>)[]} */
const waiting = [];
let loading = 0;

function loadPictures() {
  while (loading < PICTURES_AT_ONCE && waiting.length) {
    loading++;
    waiting.shift()?.().finally(() => (loading--, loadPictures()));
  }
}

/** @type {WeakMap<Element, () => Promise<void>>} */
const loaders = new WeakMap();
const onScreen = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const load = loaders.get(target);
    if (isIntersecting || !target.isConnected) onScreen.unobserve(target);
    if (isIntersecting && load) waiting.push(load);
  }
  loadPictures();
}, { rootMargin: "200px" });

/** Return a frame that loads once it is on screen. `source` is video=KEY or upload=NAME. */
export function picture(/** @type {string} */ source, /** @type {number} */ seconds) {
  const frame = box("picture");
  loaders.set(frame, async () => {
    if (!frame.isConnected) return;
    try {
      const src = URL.createObjectURL(await (await request(`poster?${source}&start=${seconds.toFixed(2)}`)).blob());
      frame.prepend(element("img", { src, alt: "", draggable: false, onload: () => URL.revokeObjectURL(src) }));
    } catch (error) {
      frame.append(element("span", { className: "missing" }, sentence(error)));
    }
  });
  onScreen.observe(frame);
  return frame;
}

/** Return a small, looping video of the first seconds of a range. @type {(source: string, start?: number, end?: number) => HTMLVideoElement} */
export function preview(source, start = 0, end = undefined) {
  const video = element("video", { muted: true, loop: true, autoplay: true, playsInline: true });
  for (const container of ["webm", "mp4"]) {
    const src = `api/preview?${source}&start=${start}${end ? `&end=${end}` : ""}&container=${container}`;
    video.append(element("source", { src, type: `video/${container}` }));
  }
  return video;
}

/** While the pointer rests on `target`, play these items in their pictures. @type {(target: HTMLElement, shown: [Item, Element][]) => void} */
export function previewOnHover(target, shown) {
  let timer = 0;
  target.onmouseenter = () => {
    timer = setTimeout(() => target.isConnected && shown.forEach(([item, frame]) => frame.append(preview(`video=${item.key}`, item.start, item.end))), 400);
  };
  target.onmouseleave = () => {
    clearTimeout(timer);
    target.querySelectorAll("video").forEach((video) => video.remove());
  };
}

/** @param {Item} item */
export const middle = (item) => picture(`video=${item.key}`, ((item.start ?? 0) + (item.end ?? item.duration)) / 2);

/** @param {Item} item */
export function when(item) {
  if (item.end === undefined) return `${clock(item.duration)} long`;
  return `${clock(item.start ?? 0)} to ${clock(item.end)} of ${clock(item.duration)}`;
}

/** @typedef {[number, string][]} Scale The least score of each verdict, the highest first. */
/** @type {Record<string, Scale>} */
export const SCALES = {
  likeness: [[0.9, "nearly the same"], [0.5, "very alike"], [0.3, "alike"], [0.15, "a little alike"], [-Infinity, "unrelated"]],
  words: [[0.8, "good match"], [0.5, "match"], [-Infinity, "no match"]],
  certainty: [[0.9, "sure"], [0.6, "fairly sure"], [-Infinity, "unsure"]],
};

/** @type {(score: number, scale: Scale) => HTMLElement} */
export function verdict(score, scale) {
  const value = Math.min(1, Math.max(0, score));
  return box("verdict", element("meter", { value }), `${Math.round(100 * value)} · ${scale.find(([least]) => score >= least)?.[1]}`);
}

/** @type {(item: Item, values?: Values) => string} */
export const watching = (item, values = {}) => address({ view: "watch", play: item.key, t: item.start, to: item.end, ...values });

/** @type {(item: Item) => HTMLAnchorElement} */
export const similar = (item) =>
  element("a", { href: address({ view: "search", video: item.key, start: item.start, end: item.end }), className: "button" }, "Find similar");

/**
 * @typedef {{scale?: Scale, link?: (item: Item) => string, actions?: (item: Item) => Node[], hover?: boolean}} Options
 * @type {(item: Item, options?: Options) => HTMLElement}
 */
export function card(item, { scale, link = watching, actions = () => [similar(item)], hover = true } = {}) {
  const frame = middle(item);
  const name = element("span", { className: "name", title: item.video }, element("bdi", {}, item.video));
  const opener = element("a", { href: link(item), className: "open" }, frame, name, box("facts", when(item)));
  if (item.label) opener.append(box("label", item.label));
  if (scale && item.score !== undefined) opener.append(verdict(item.score, scale));
  if (hover) previewOnHover(opener, [[item, frame]]);
  return element("article", { className: "card" }, opener, box("actions", ...actions(item)));
}

/** Return a grid of cards. The player's next and previous follow this list. @type {(items: Item[], options?: Options) => HTMLElement} */
export function grid(items, options = {}) {
  keep("list", items.map((item) => ({ key: item.key, href: (options.link ?? watching)(item) })));
  return box("grid", ...items.map((item) => card(item, options)));
}
